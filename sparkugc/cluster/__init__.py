"""Where Spark and numeric code meet: the session, and moving blocks of arrays between tasks."""
