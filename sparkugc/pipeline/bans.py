"""Today's blocks, bans and memberships, in the form in which they are applied to an earlier run's tables."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkugc.config.schema import Settings
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import read_bans, reading_settings
from sparkugc.data.reading.item_rules import audience_keys
from sparkugc.data.rules import Rules, item_digest, keep_rules
from sparkugc.engine.blocks import NOBODY
from sparkugc.engine.frames import Frames
from sparkugc.engine.session import sql_settings
from sparkugc.output.layout import ITEM_COLUMNS, USER_COLUMNS


@dataclass(frozen=True)
class Bans:
    rules: Rules  # with `excluded_items`, where there are excluded users
    # item_id, creator_id and the keys of its `audiences`, which have NOBODY if the item is blocked or excluded.
    items: DataFrame
    item_count: int
    listed: DataFrame | None = None  # the items table, with the names of any audiences. Any other item is forbidden.

    def without_excluded_users(self, frame: DataFrame) -> DataFrame:
        columns = [name for name in USER_COLUMNS if name in frame.columns]
        return reduce(lambda rows, column: self.rules.without("excluded_users", rows, column), columns, frame)

    def without_excluded(self, frame: DataFrame) -> DataFrame:
        """For a table that is no list."""
        columns, frame = [name for name in ITEM_COLUMNS if name in frame.columns], self.without_excluded_users(frame)
        return reduce(lambda rows, column: self.rules.without("excluded_items", rows, column), columns, frame)

    def holds_excluded(self, frame: DataFrame) -> bool:
        named = {"excluded_users": USER_COLUMNS, "excluded_items": (*ITEM_COLUMNS, "because_item_id")}
        return any(
            not self.rules.within(rule, frame.select(column), column).isEmpty()
            for rule, columns in named.items()
            for column in columns
            if rule in self.rules.tables and column in frame.columns
        )

    def item_counts(self) -> dict[str, int]:
        """Of the items table, as a run records them."""
        if self.listed is None:
            return {}
        counts = {"listed_items": F.count_distinct("item_id")}
        if "audiences" in self.listed.columns:
            counts["restricted_items"] = F.count_if(F.size("audiences") > 0)
        return self.listed.agg(*(count.alias(name) for name, count in counts.items())).collect()[0].asDict()

    def exclusions(self) -> Bans:
        """Without any other rule."""
        rules = replace(
            self.rules, tables={name: self.rules.tables[name] for name in ("excluded_users", "excluded_items")}
        )
        items = self.items.join(rules.tables["excluded_items"], "item_id", "left_semi")
        return Bans(rules, items, rules.sizes["excluded_items"])


def current_bans(
    frames: Frames, settings: Settings, tables: Iterable[DataFrame], stored: DataFrame | None = None
) -> Bans:
    """With ids of the types that these tables have. The `stored` facts of items stand in for the items table."""
    types = {field.name: field.dataType for table in tables for field in table.schema}
    user, item = (types.get(name, StringType()) for name in ("user_id", "item_id"))
    with sql_settings(frames.spark, reading_settings(settings)):
        sources, listed = read_bans(frames.spark, settings, user, item, with_items=stored is None)
        rules = keep_rules(frames, sources)
        with explained("input.items"):
            listed = listed and frames.keep(listed)
    facts = frames.spark.range(0, 0, 1, 1).select(
        F.lit(None).cast(item).alias("item_id"), F.lit(None).cast(user).alias("creator_id"), _audiences()
    )
    if stored is not None:
        facts = facts.unionByName(stored.select(*facts.columns))
    elif listed is not None:
        facts = item_facts(listed)
    forbidden = [rules.tables["blocked_items"]] if "blocked_items" in rules.tables else []
    if "excluded_users" in rules.tables:
        forbidden.append(rules.within("excluded_users", facts, "creator_id").select("item_id").distinct())
        rules = rules.with_table("excluded_items", forbidden[-1])
    for items in forbidden:
        facts = facts.unionByName(items.select("item_id", _audiences(NOBODY)), allowMissingColumns=True)
    required = F.array_sort(F.array_distinct(F.flatten(F.collect_list("audiences")))).alias("audiences")
    facts = frames.keep(facts.groupBy("item_id").agg(F.max("creator_id").alias("creator_id"), required))
    return Bans(rules, facts, facts.count(), listed)


def item_facts(listed: DataFrame) -> DataFrame:
    return listed.select("item_id", "creator_id", audience_keys() if "audiences" in listed.columns else _audiences())


def digests(bans: Bans, cut: int) -> dict[str, int]:
    """As `Dataset.ban_digests` has them for a log with this cut."""
    found = dict(bans.rules.digests)
    if bans.listed is not None:
        found["items"] = bans.listed.agg(F.sum(item_digest(bans.listed, cut))).collect()[0][0] or 0
    return found


def _audiences(*keys: int) -> Column:
    return F.array(*map(F.lit, keys)).cast("array<long>").alias("audiences")
