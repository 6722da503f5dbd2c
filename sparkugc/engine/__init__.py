"""The Spark session, partitions as arrays, and shared tables: the only code that knows Spark's internals."""
