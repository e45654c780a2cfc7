"""The export folder: writing it, and reading it back."""
