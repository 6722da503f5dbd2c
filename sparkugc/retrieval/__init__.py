"""Exact and approximate top N under the rules of eligibility, and the tables of lists."""
