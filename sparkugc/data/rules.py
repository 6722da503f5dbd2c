"""The site's rules: who is left out, who gets a list, and what a list may hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.rule_sources import RULE_COLUMNS, RULES, sources_of
from sparkugc.data.spelling import compare_spelling, example_of
from sparkugc.engine.blocks import Array
from sparkugc.engine.frames import Frames
from sparkugc.errors import InputError, SpellingError
from sparkugc.progress import log


@dataclass(frozen=True)
class Rules:
    frames: Frames
    tables: dict[str, DataFrame]
    sizes: dict[str, int]
    as_given: dict[str, DataFrame]  # with the rows whose ids do not fit the log's type
    digests: dict[str, int]  # each differs whenever its source's rows do

    def counts(self, names: Iterable[str] = RULE_COLUMNS) -> dict[str, int]:
        """The rows of those of these sources that are set."""
        return {name: self.sizes[name] for name in names if name in self.as_given}

    def with_table(self, name: str, table: DataFrame) -> Rules:
        table = self.frames.keep(table)
        return replace(self, tables=self.tables | {name: table}, sizes=self.sizes | {name: table.count()})

    def without(self, rule: str, frame: DataFrame, column: str | None = None) -> DataFrame:
        """The rows that the rule's table does not name. `column` stands for its only one."""
        return self._joined(rule, frame, column, "left_anti")

    def within(self, rule: str, frame: DataFrame, column: str | None = None) -> DataFrame:
        return self._joined(rule, frame, column, "left_semi")

    def names(self, rule: str, frame: DataFrame, column: str, mark: str) -> DataFrame:
        """Add a column that says whether the rule's table has the row's id."""
        if rule not in self.tables:
            return frame.withColumn(mark, F.lit(False))
        named = self._small(rule).toDF(column).withColumn(mark, F.lit(True))
        return frame.join(named, column, "left").fillna(False, mark)

    def check_spelling(self, users: DataFrame, items: DataFrame, are_all: bool = True) -> None:
        """Against the distinct known ids. A ban in another spelling would do nothing, unseen."""
        for rule, table in self.as_given.items():
            # A membership in another spelling grants nothing, which is safe.
            for column in RULE_COLUMNS[rule] if rule != "memberships" else ():
                named = table.select(F.coalesce(F.col(column).cast("string"), f"unfit_{column}")).distinct()
                known = items if column == "item_id" else users
                check_named_ids(f"input.{rule}", column, self.frames.lookup(named, self.sizes[rule]), known, are_all)

    def _joined(self, rule: str, frame: DataFrame, column: str | None, how: str) -> DataFrame:
        if rule not in self.tables:
            return frame
        named = self._small(rule).toDF(column) if column else self._small(rule)
        return frame.join(named, named.columns, how).select(*frame.columns)

    def _small(self, rule: str) -> DataFrame:
        rows = sum(self.counts(sources_of(rule)).values()) if rule in RULES else self.sizes[rule]
        return self.frames.lookup(self.tables[rule], rows)


def check_named_ids(setting: str, column: str, named: DataFrame, known: DataFrame, are_all: bool = True) -> None:
    """`are_all` says that no id of the site is missing from the known ones, so that none matching is worth a word."""
    matched, misspelt = compare_spelling(named, known)
    if misspelt:
        raise SpellingError(
            f"{setting} names the {column} {misspelt[0]!r}, which the input spells {misspelt[1]!r}, so the row would "
            "not apply. Spell the ids alike. If these are two ids, leave the row out with a query."
        )
    if are_all and not matched and (theirs := example_of(named.toDF("id"), "id")) is not None:
        ours = example_of(known.toDF("id"), "id")
        log.warning("%s names no known %s. Its ids are like %r, the log's like %r.", setting, column, theirs, ours)


def excluded_hashes(rules: Rules, items: DataFrame | None) -> dict[str, Array]:
    """Of the excluded users, and of their items among these, by the name of a table. They tell a later run what this
    one has left out, without keeping the ids."""
    if "excluded_users" not in rules.tables:
        return {}
    found = {"excluded_users": hashes_of(rules.tables["excluded_users"], "user_id")}
    if items is not None:
        found["excluded_items"] = hashes_of(rules.within("excluded_users", items, "creator_id"), "item_id")
    return found


def id_hash(column: str) -> Column:
    """A user's has 32 bits, too few to single them out among all possible ids. Items are many more, and need 64."""
    return (F.hash if column == "user_id" else F.xxhash64)(F.col(column).cast("string")).cast("long").alias("hash")


def hashes_of(frame: DataFrame, column: str) -> Array:
    return frame.dropna(subset=column).select(id_hash(column)).toArrow()["hash"].to_numpy()


def keep_rules(frames: Frames, sources: Mapping[str, DataFrame]) -> Rules:
    """Read each rule's table once, so that all tables of a run obey the same version of it.

    A table then has the rows of the rules that add to it too, as `excluded_users` has the erased ones.
    """
    given, tables, sizes, digests = {}, {}, {}, {}
    for name, table in sources.items():
        with explained(f"input.{name}"):
            # Memberships are many, and their partitions drop the repeats.
            kept = given[name] = frames.keep(table if name == "memberships" else table.distinct())
        columns = RULE_COLUMNS[name]
        tables[name] = kept.select(*columns).dropna()
        whole = F.concat(*columns)
        rows, sizes[name], digests[name] = kept.agg(F.count("*"), F.count(whole), F.sum(F.hash(*columns))).collect()[0]
        if rows > sizes[name]:
            fault = f"input.{name} has ids that are not whole numbers, as those of the log are."
            if not sizes[name]:
                raise InputError(f"{fault} None of its rows could apply: check that it holds the same ids.")
            log.warning("%s Those rows are left out.", fault)
    for name in sources:
        if rule := RULES[name].adds_to:
            added = tables.pop(name).toDF(*RULE_COLUMNS[rule])
            tables[rule] = tables[rule].union(added).distinct() if rule in tables else added
    return Rules(frames, tables, sizes, given, digests)


def item_digest(items: DataFrame, cut: int) -> Column:
    """Summed up, it changes when an item from before the cut goes, or changes its creator or its audiences."""
    columns = (F.col(name).cast("string") for name in ("item_id", "creator_id", "audiences") if name in items.columns)
    is_counted = F.col("item_id").isNotNull() & F.coalesce(F.col("time") < cut, F.lit(True))
    return F.when(is_counted, F.hash(*columns)).otherwise(0).cast("long").alias("digest")
