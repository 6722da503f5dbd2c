"""Popularity, coverage, role similarity, co-occurrence and trending."""
