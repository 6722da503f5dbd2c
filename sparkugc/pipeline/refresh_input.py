"""What a refresh reads: the condensed log and the events since, or the whole log where those would not do."""

from collections.abc import Mapping
from datetime import datetime

from pyspark.sql import DataFrame, SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.condensed import read_since
from sparkugc.data.reading.inputs import Inputs
from sparkugc.output.model_store import StoredModel
from sparkugc.progress import log
from sparkugc.times import micros


def condensed_inputs(
    spark: SparkSession,
    settings: Settings,
    stored: StoredModel,
    at: datetime,
    given: Mapping[str, DataFrame],
    needs_all_items: bool,
) -> Inputs | None:
    """None where the log must be read whole."""
    lacks_items = needs_all_items and "dropped_items" in stored.tables
    is_usable = stored.log and stored.log["cut"] <= micros(at) and not lacks_items
    if is_usable and (inputs := read_since(spark, settings, given, stored.log, stored.tables)):
        return inputs
    if "cut" in stored.log or stored.figures.get("cut"):
        log.info("What the night has stored does not serve these settings and rules, so the log is read whole.")
    return None


def whole_log_tables(settings: Settings) -> list[str]:
    """The lists that are switched on, and that a log without its dropped items cannot give."""
    lengths = {"similar_items": settings.recommend.similar_items, "recommended_creators": settings.recommend.creators}
    return [name for name, length in lengths.items() if length]
