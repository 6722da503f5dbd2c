"""How many users consumed each item, and how often."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset


def popularity(dataset: Dataset) -> DataFrame:
    """item, consumers, events: for the items that have any."""
    return dataset.pairs.groupBy("item").agg(F.count("*").alias("consumers"), F.sum("events").alias("events"))
