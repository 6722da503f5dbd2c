"""What a score is. Numeric code only: nothing here imports Spark."""
