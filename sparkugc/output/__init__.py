"""Publishing tables and models, in each table format, and their retention."""
