"""The tools on top: bench, inspect and the report."""
