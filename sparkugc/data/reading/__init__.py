"""From files and tables to frames with fixed column names."""
