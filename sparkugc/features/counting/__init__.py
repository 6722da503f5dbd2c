"""The loops that count inside a task. Nothing here imports Spark."""
