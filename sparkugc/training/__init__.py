"""Fitting one factor model across partitions. Only `job` imports Spark."""
