"""Naive Bayes over co-occurrence."""
