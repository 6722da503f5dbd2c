"""The events of a day on which lists are tested."""

from datetime import date, timedelta

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.reading.inputs import Inputs, reading_settings
from sparkugc.data.samples import sampled
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import sql_settings
from sparkugc.times import micros, start_of


def events_of_day(frames: Frames, inputs: Inputs, settings: Settings, day: date) -> DataFrame:
    """user_id, item_id: the distinct pairs of one day."""
    on_day = ~_before(day, settings.timezone) & _before(day + timedelta(days=1), settings.timezone)
    with sql_settings(frames.spark, reading_settings(settings)):
        events = inputs.events.where(on_day & (F.col("weight") > 0) & F.col("bad_row").isNull())
        return frames.keep(events.select("user_id", "item_id").distinct())


def first_events_of_day(frames: Frames, inputs: Inputs, settings: Settings, day: date) -> DataFrame:
    """user_id, item_id, time: the pairs that begin on this day, between a user and another's item."""
    zone, pair = settings.timezone, ["user_id", "item_id"]
    with sql_settings(frames.spark, reading_settings(settings)):
        events = inputs.events.where((F.col("weight") > 0) & F.col("bad_row").isNull() & sampled(settings, "user_id"))
        events = events.where(_before(day + timedelta(days=1), zone)).dropna(subset=pair)
        events = events.groupBy(*pair).agg(F.min("time").alias("time")).where(~_before(day, zone))
        if inputs.items is not None:
            events = events.join(
                inputs.items.select(F.col("creator_id").alias("user_id"), "item_id"), pair, "left_anti"
            )
        if inputs.excluded_users is not None:
            events = events.join(inputs.excluded_users, "user_id", "left_anti")
        return frames.keep(events)


def has_events_before(frames: Frames, inputs: Inputs, settings: Settings, day: date) -> bool:
    with sql_settings(frames.spark, reading_settings(settings)):
        return not inputs.events.where(_before(day, settings.timezone)).isEmpty()


def _before(day: date, timezone: str) -> Column:
    return F.col("time") < micros(start_of(day, timezone))
