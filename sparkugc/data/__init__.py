"""Reading the input, checking it, and indexing the log."""
