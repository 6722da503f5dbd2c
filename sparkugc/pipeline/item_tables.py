"""What a run stores of its items beside its tables, for the commands that do not read the input as it did."""

from pyspark.sql import functions as F

from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import reading_settings
from sparkugc.engine.session import sql_settings
from sparkugc.models.tables import item_facts
from sparkugc.output.layout import ITEM_FACTS, TITLES
from sparkugc.output.publication import Publication
from sparkugc.pipeline.api import Community
from sparkugc.times import micros

TITLE_LENGTH = 120


def store_item_facts(publication: Publication, community: Community) -> None:
    if community.inputs.items is not None:
        publication.store(ITEM_FACTS, item_facts(community.dataset))


def store_titles(publication: Publication, community: Community) -> None:
    """An item's title is the first line of its text. With a condensed log, only the new and the kept items have one."""
    if (items := community.indexed_items) is None or "text" not in items.columns:
        return
    title = F.substring(F.regexp_extract("text", r"\S.*", 0), 1, TITLE_LENGTH)
    items = items.where(F.col("bad_row").isNull() & F.coalesce(F.col("time") < micros(community.cut), F.lit(True)))
    if (excluded := community.inputs.excluded_users) is not None:
        items = items.join(excluded.toDF("creator_id"), "creator_id", "left_anti")
    with sql_settings(community.spark, reading_settings(community.settings)), explained("input.items"):
        rows = items.select("item_id", "creator_id", title.alias("title"))
        publication.store(TITLES, rows.dropna(subset="item_id"))
