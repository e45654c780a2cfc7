"""The C launcher and runtime of an export, and the tables that fill them."""
