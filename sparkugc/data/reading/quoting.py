"""How each CSV file writes a quote inside a field. No file says so, and a wrong guess shifts or swallows rows."""

from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from operator import or_

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.reading.columns import FILE, quoted
from sparkugc.data.reading.faults import MALFORMED
from sparkugc.data.reading.listing import Files, path_of

# The reader's options for each way.
QUOTINGS: dict[str, dict[str, str]] = {
    "doubled": {},  # RFC 4180: pandas, spreadsheets, and Postgres's CSV
    "backslash": {"escape": "\\"},  # Spark and MySQL
    "none": {"quote": ""},  # the text dumps of Postgres, Hive and SQL Server, and those of SQLite and Redshift
}


def by_quoting(
    files: Files, separator: str, ids: list[str], parse: Callable[[Files, dict[str, str]], DataFrame]
) -> list[tuple[Files, dict[str, str]]]:
    """A file that leaves doubt is parsed in each way, and gets the one under which most of its rows are whole."""
    line = F.replace("value", F.lit("\0"))  # UTF-16 has a zero byte beside each of these characters.
    signs = {"backslash": line.contains('\\"')}
    # Nobody leaves commas unquoted, and the lines of a quoted text can look like rows.
    if separator != ",":
        signs["none"] = line.contains('"') & (F.regexp_count(line, F.lit('"')) % 2 == 1)
    found = F.explode(F.array_compact(F.array(*(F.when(sign, name) for name, sign in signs.items()))))
    lines = files.load(files.spark.read, "text").where(F.col("value").contains('"'))
    doubts = defaultdict(set)
    for file, name in lines.select(FILE, found).distinct().collect():
        doubts[name].add(path_of(files.spark, file))
        doubts["doubled"].add(path_of(files.spark, file))

    best: dict[str, tuple[int, str]] = {}
    # The first wins a tie: a backslash before a quote is seldom chance.
    for name in filter(doubts.get, ("backslash", "doubled", "none")):
        rows = parse(files.only(sorted(doubts[name])), QUOTINGS[name])
        is_broken = reduce(or_, (quoted(column).startswith('"') for column in ids), F.col(MALFORMED).isNotNull())
        # Spark refuses a query that asks for no column but the one of malformed rows.
        counts = rows.groupBy(FILE).agg(F.count("*"), F.count_if(is_broken), F.count(rows[0]))
        for file, count, broken, _ in counts.collect():
            path, merit = path_of(files.spark, file), count - 2 * broken
            # Where quotes mean nothing, nothing could break a row.
            if (path not in best or merit > best[path][0]) and not (name == "none" and broken):
                best[path] = merit, name
    groups = defaultdict(list)
    for path in files.paths:
        groups[best[path][1] if path in best else "doubled"].append(path)
    return [(files.only(paths), QUOTINGS[name]) for name, paths in groups.items()]
