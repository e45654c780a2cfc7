"""The loop that joins scheduler, search, runner and records, with its tasks and results."""
