"""The blend: signals as of any moment, candidates, and the small model that ranks them.

Only `job` imports Spark.
"""
