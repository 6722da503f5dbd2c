"""Array helpers that every stage's tasks share. Nothing here imports Spark."""
