"""CSV and JSON lines through Spark's readers, with the rows that those would misread marked or refused."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add, and_, or_
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkugc.data.reading.columns import ASSUMED_UTF8, FILE, UNDECODED, UNTYPED, plain_name, quoted
from sparkugc.data.reading.faults import MALFORMED, example, refusing
from sparkugc.data.reading.listing import Files
from sparkugc.data.reading.quoting import by_quoting
from sparkugc.errors import InputError

# Without schema inference every column is text, so that 007 and 7 stay two ids.
CSV_OPTIONS = {
    "multiline": "true",
    "escape": '"',
    "ignoreleadingwhitespace": "true",
    "ignoretrailingwhitespace": "true",
    "columnnameofcorruptrecord": MALFORMED,
}
SEPARATORS = ",;\t|"
HEADER_WITHIN = 20
BYTE_ORDER_MARK = "\ufeff"
END = "(end of row)"


@dataclass(frozen=True)
class Head:
    """How a CSV file begins."""

    separator: str
    titles: list[list[str]]  # the rows above the header
    header: list[str] | None
    rows: list[list[str]]


def read_json(files: Files, options: Mapping[str, Any], setting: str) -> DataFrame:
    _refuse_lines_read_whole(files, options, setting)
    frame = files.load(files.spark.read.options(columnNameOfCorruptRecord=MALFORMED).options(**options), "json")
    if set(frame.columns) == {MALFORMED, FILE, *files.partitions}:
        raise InputError(
            f"{setting}.path does not hold one JSON object on each line, in UTF-8. For one array over many lines, set "
            "options = { multiLine = true }. Save lines in another encoding as UTF-8."
        )
    if MALFORMED not in frame.columns:
        return frame
    row, message = F.col(MALFORMED), f"{setting}.path has zero bytes in the line {{}}. Save the file as UTF-8."
    frame = frame.where(refusing(F.lit(True), row.contains("\0"), message, F.replace(row, F.lit("\0"))))
    return frame.withColumn(MALFORMED, example(row))


def _refuse_lines_read_whole(files: Files, options: Mapping[str, Any], setting: str) -> None:
    """Under multiLine, Spark would take each file's first line for all of it."""
    if str(options.get("multiline")).lower() != "true":
        return
    line = F.trim("value")
    lines = files.load(files.spark.read.options(**options), "text").where(line != "")
    starts = lines.select(FILE, line.startswith("{") & line.endswith("}")).head(2)
    if len(starts) == 2 and starts[0] == starts[1] and starts[0][1]:
        raise InputError(f"{setting}.path holds one JSON object on each line. Drop multiLine from its options.")


def read_csv(files: Files, given: Mapping[str, Any], setting: str, keys: list[str]) -> list[DataFrame]:
    """One frame for each way of quoting. The header is the first line that names one of the columns `keys`."""
    options = CSV_OPTIONS | dict(given)
    separator = options.pop("delimiter", None) or options.pop("sep", None)
    has_header = str(options.pop("header", True)).lower() != "false"
    separators = [str(separator).replace("\\t", "\t")] if separator else list(SEPARATORS)
    lines = _first_lines(files, {"linesep": "\n"} | options, setting)
    if len(lines) == 1 and "\r" in lines[0]:
        lines = lines[0].split("\r")[:HEADER_WITHIN]
    elif str(options["ignoretrailingwhitespace"]).lower() == "true":
        # Spark would expect the first line's ending of all. This way the CR of a CRLF is trimmed like a space.
        options.setdefault("linesep", "\n")
    head = _head([line.replace("\r", "") for line in lines if line], separators, keys if has_header else None, setting)

    plain = [plain_name(name) for name in head.header or [""] * len(head.rows[0])]
    for key in keys:
        if plain.count(plain_name(key)) > 1:
            raise InputError(f"{setting}: the header has two columns called {key!r}. Keep one.")
    names = [f"_c{at}" if name in ["", *plain[:at]] else (head.header or plain)[at] for at, name in enumerate(plain)]
    options["sep"] = head.separator

    def parse(chosen: Files, quoting: dict[str, str]) -> DataFrame:
        return chosen.load(files.spark.read.options(**options | quoting).schema(_texts([*names, MALFORMED])), "csv")

    ids = [name for name in names if plain_name(name) in map(plain_name, keys)]
    marks = {ASSUMED_UTF8: not given.keys() & {"encoding", "charset"}, UNTYPED: "nullvalue" not in given}
    groups = [(files, {})] if given.keys() & {"quote", "escape"} else by_quoting(files, head.separator, ids, parse)
    frames = (_checked(parse(chosen, quoting), names, head, options | quoting, setting) for chosen, quoting in groups)
    return [frame.select(*(quoted(name).alias(name, metadata=marks) for name in frame.columns)) for frame in frames]


def _first_lines(files: Files, options: Mapping[str, Any], setting: str) -> list[str]:
    """Through Spark, which knows the file system, the compression and the encoding."""
    whole_lines = {**options, "sep": "\x1f", "quote": ""}
    whole_lines |= dict.fromkeys(("ignoreleadingwhitespace", "ignoretrailingwhitespace"), "false")
    reader = files.spark.read.options(**whole_lines).schema("`whole line` string")
    rows = files.load(reader, "csv").head(HEADER_WITHIN)
    texts = ((row[0] or "").lstrip(BYTE_ORDER_MARK).rstrip("\r") for row in rows)
    lines = [text[: csv.field_size_limit()] for text in texts if text]
    if not lines:
        raise InputError(f"{setting} is empty: it has not even a header. Check its path.")
    if "\0" in "".join(lines[:2]) or lines[0].startswith(2 * UNDECODED):
        raise InputError(f'{setting}.path is not UTF-8. Name its encoding, as in options = {{ encoding = "UTF-16" }}.')
    return lines


def _head(lines: list[str], separators: list[str], keys: list[str] | None, setting: str) -> Head:
    """The separator is the one under which a line names the most `keys`; without a header, gives the most fields."""

    def cells(line: str, separator: str) -> list[str]:
        if len(separator) > 1:
            return line.split(separator)
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])

    parsed = {separator: [cells(line, separator) for line in lines] for separator in separators}
    if keys is None:
        separator = max(parsed, key=lambda each: min(map(len, parsed[each])))
        return Head(separator, [], None, parsed[separator])
    wanted = set(map(plain_name, keys))
    for number in range(len(lines)):
        named = {each: len(wanted.intersection(map(plain_name, rows[number]))) for each, rows in parsed.items()}
        if named[separator := max(named, key=named.__getitem__)]:
            rows = parsed[separator]
            return Head(separator, rows[:number], rows[number], rows[number + 1 :])
    raise InputError(
        f"{setting}: no header names the column {' or '.join(map(repr, keys))}. "
        f"The file begins {' / '.join(line[:150] for line in lines[:3])!r}.\n"
        f'Name its columns in [{setting}], or its separator in options = {{ sep = ":" }}. '
        "With options = { header = false }, the columns are _c0, _c1 and so on."
    )


def _checked(frame: DataFrame, names: list[str], head: Head, options: Mapping[str, Any], setting: str) -> DataFrame:
    """Without the rows that are no data, and with MALFORMED set only where values are in wrong columns."""
    cells, text = [quoted(name) for name in names], F.btrim(F.col(MALFORMED), F.lit("\r\n"))
    row, is_data = F.concat_ws(head.separator, *cells), F.coalesce(*cells, F.lit(None)).isNotNull()
    if head.titles:
        titles = ["".join(cell.strip() for cell in title[: len(names)]) for title in head.titles]
        is_data &= ~F.btrim(F.concat_ws("", *cells), F.lit(BYTE_ORDER_MARK)).isin(titles)
    if head.header:
        # Each file of a folder has a header, and so has each part of a file that was joined from several.
        plain = [plain_name(name) for name in head.header]
        named = [F.lower(F.btrim(cell, F.lit(f'{BYTE_ORDER_MARK}" '))) for cell in cells]
        is_header = reduce(and_, (cell.eqNullSafe(name) for cell, name in zip(named, plain, strict=True) if name))
        out_of_place = reduce(
            add,
            (
                F.when(cell.isin(plain) & (cell != name), 1).otherwise(0)
                for cell, name in zip(named, plain, strict=True)
            ),
        )
        differs = f"{setting}: the files' headers differ. One is {{}}. Give all the same."
        # Under another separator a file's header is one cell, and none of its rows would have both ids.
        is_joined = F.regexp_replace(named[0], f'[{SEPARATORS}" ]', "") == re.sub(
            f'[{SEPARATORS}" ]', "", "".join(plain)
        )
        is_other = (out_of_place > 1) | (cells[-1].isNull() & is_joined)
        is_data &= refusing(~is_header, is_other, differs, row)
    unclosed = f"{setting}: a quote is never closed in the row {{}}. Mend it."
    frame = frame.where(refusing(is_data, _swallows_rows(cells, text, head.separator), unclosed, row))

    # A short row only lacks values. In a long one, such as with a bare comma in a title, they are in wrong columns.
    spare = int(all(len(each) > len(names) and not each[-1].strip() for each in head.rows))
    wider = _texts([f"c{at}" for at in range(len(names) + spare + 1)]).simpleString()
    parsing = {name: str(value) for name, value in options.items() if name in ("sep", "quote", "escape")}
    # Marking the row's end makes an empty last field count.
    fields = F.from_csv(F.concat(text, F.lit(f"{head.separator}{END}")), wider, parsing)
    ends = F.array(*(fields[f"c{at}"].eqNullSafe(END) for at in range(len(names) + spare + 1)))
    is_long = ~F.array_contains(ends, True)
    if spare:
        is_long |= ~F.coalesce(F.trim(fields[f"c{len(names)}"]), F.lit("")).isin("", END)
    return frame.withColumn(MALFORMED, F.when(text.isNotNull() & is_long, example(text)))


def _swallows_rows(cells: list[Column], text: Column, separator: str) -> Column:
    """A quote that is never closed leaves a short row of several lines, or a cell whose later lines are records.

    Prose has a space after its commas, and a record none. A later quote may end the cell in the middle of a record.
    """
    field = f"(?:(?!{re.escape(separator)})[^\\n])*+"
    record = field + f"{re.escape(separator)}(?! ){field}" * (len(cells) - 1)
    only_records = f"\\A[^\\n]*+(?:\\n(?=[^\\r\\n]){record})++(?:\\n[^\\n]*+)?\\s*\\z"
    is_short = text.contains("\n") & cells[-1].isNull()
    return reduce(or_, (cell.contains("\n") & cell.rlike(only_records) for cell in cells), is_short)


def _texts(names: list[str]) -> StructType:
    return StructType([StructField(name, StringType()) for name in names])
