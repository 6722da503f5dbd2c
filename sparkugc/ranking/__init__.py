"""Exact top N under the rules of eligibility. Only `job` imports Spark."""
