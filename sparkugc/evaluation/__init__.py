"""Comparing and tuning models offline."""
