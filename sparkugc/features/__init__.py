"""The four features, as Spark jobs over a dataset. Their counting loops are in `counting`."""
