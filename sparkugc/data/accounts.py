"""Accounts that are unlike a person: bots, and placeholders that stand for many people."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from sparkugc.progress import log

# Far out of line is this many times the activity of a busy account, which is at the 99th percentile.
TIMES_BUSY, LEAST_ACTIVITY = 20, 100
# However small the site, this many accounts may be above that percentile.
FEWEST_ABOVE_BUSY = 10
PLACEHOLDER = r"(?i)^(\[.*\]|<.*>|\\N|null|none|nan|n/a|undefined|anonymous|guest|deleted|unknown|-1)$"
MOST_RECORDED, MOST_LOGGED = 100, 5


def summarise_accounts(accounts: DataFrame, count: int) -> Row:
    """`accounts` has user_id, and the `events` and created `items` of each."""
    share = min(max(1 - FEWEST_ABOVE_BUSY / count, 0.5), 0.99) if count else 0.5
    busy = (F.percentile(F.when(F.col(name) > 0, F.col(name)), share).alias(name) for name in ("events", "items"))
    return accounts.agg(
        *busy,
        F.count_if(F.col("events") > 0).alias("consumers"),
        F.count_if(F.col("items") > 0).alias("creators"),
        F.count_if((F.col("events") > 0) & (F.col("items") > 0)).alias("both"),
    ).collect()[0]


def unusual_accounts(accounts: DataFrame, summary: Row) -> list[Row]:
    """user_id, events, items: the most active first."""
    is_placeholder, is_unusual = F.col("user_id").cast("string").rlike(PLACEHOLDER), F.lit(False)
    for name in ("events", "items"):
        busy = summary[name] or 0
        is_unusual |= F.col(name) >= max(TIMES_BUSY * busy, LEAST_ACTIVITY)
        is_unusual |= (F.col(name) > busy) & is_placeholder
    most_active = accounts.where(is_unusual).orderBy((F.col("events") + F.col("items")).desc(), "user_id")
    return most_active.select("user_id", "events", "items").head(MOST_RECORDED)


def report_accounts(found: Sequence[Row]) -> None:
    if found:
        named = (f"{row.user_id!r} ({row.events:,} events, {row['items']:,} items)" for row in found[:MOST_LOGGED])
        more = f" and {len(found) - MOST_LOGGED} more" if len(found) > MOST_LOGGED else ""
        log.warning(
            "Accounts whose activity is far out of line: %s%s. Put bots and placeholders in input.excluded_users.",
            ", ".join(named),
            more,
        )
