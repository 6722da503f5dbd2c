"""Reading input and publishing output: the only code that knows paths and formats."""
