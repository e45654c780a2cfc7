"""The morning's report: what changed, and one self-contained HTML page."""
