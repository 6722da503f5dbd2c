"""CSV and JSON lines through Spark's readers, with the rows that those would misread marked or refused."""

import csv
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparkugc.errors import InputError
from sparkugc.lake.columns import ASSUMED_UTF8, UNDECODED, plain_name, quoted
from sparkugc.lake.faults import MALFORMED, example, refusing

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


def read_json(spark: SparkSession, path: str, options: Mapping[str, Any], setting: str) -> DataFrame:
    frame = spark.read.options(columnNameOfCorruptRecord=MALFORMED).options(**options).json(path)
    if frame.columns == [MALFORMED]:
        raise InputError(
            f"{setting}.path does not hold one JSON object on each line, in UTF-8. For one array over many lines, "
            f"set {setting}.options = {{ multiLine = true }}; for another encoding, also its `encoding`."
        )
    return frame.withColumn(MALFORMED, example(F.col(MALFORMED))) if MALFORMED in frame.columns else frame


def read_csv(spark: SparkSession, path: str, given: Mapping[str, Any], setting: str, keys: list[str]) -> DataFrame:
    """The header is the first line that names one of the columns `keys`. Another may be in the folders' names."""
    options = CSV_OPTIONS | {name.lower(): value for name, value in given.items()}
    if "delimiter" in options:
        options["sep"] = options.pop("delimiter")
    if str(options.pop("header", True)).lower() == "false":
        frame = spark.read.options(**options).csv(path)
    else:
        options["sep"], titles, names = _find_header(_first_lines(spark, path, options), options, setting, keys)
        frame = _below_header(spark, path, options, titles, names, setting, keys)
    if "encoding" in options or "charset" in options:
        return frame
    return frame.select(*(quoted(name).alias(name, metadata={ASSUMED_UTF8: True}) for name in frame.columns))


def _first_lines(spark: SparkSession, path: str, options: Mapping[str, Any]) -> list[str]:
    """Through Spark, which knows the file system, the compression and the encoding."""
    whole_lines = {**options, "sep": "\x1f", "quote": "", "ignoreleadingwhitespace": "false"}
    rows = spark.read.options(**whole_lines).schema("line string").csv(path).head(HEADER_WITHIN)
    return [row[0].lstrip(BYTE_ORDER_MARK) for row in rows if row[0]]


def _find_header(
    lines: list[str], options: Mapping[str, Any], setting: str, keys: list[str]
) -> tuple[str, list[list[str]], list[str]]:
    """The separator, the rows above the header, and the header."""
    if not lines:
        raise InputError(f"{setting} is empty: it has not even a header. Check its path.")
    if "\0" in "".join(lines[:2]) or lines[0].startswith(2 * UNDECODED):
        raise InputError(f'{setting}.path is not UTF-8. Name its encoding, as in options = {{ encoding = "UTF-16" }}.')

    def cells(line: str, separator: str) -> list[str]:
        if len(separator) > 1:
            return line.split(separator)
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))

    for number, line in enumerate(lines):
        separator = str(options.get("sep", ",")).replace("\\t", "\t")
        with suppress(csv.Error):
            separator = separator if "sep" in options else csv.Sniffer().sniff(line, SEPARATORS).delimiter
        with suppress(csv.Error):
            if set(map(plain_name, keys)) & set(map(plain_name, cells(line, separator))):
                return separator, [cells(title, separator) for title in lines[:number]], cells(line, separator)
    raise InputError(
        f"{setting}: no header names the column {' or '.join(map(repr, keys))}. The file begins {lines[0][:200]!r}.\n"
        f'Name its columns in [{setting}], or its separator in options = {{ sep = ":" }}. '
        "With options = { header = false }, the columns are _c0, _c1 and so on."
    )


def _below_header(
    spark: SparkSession, path: str, options: Mapping[str, Any], titles: list[list[str]], header: list[str],
    setting: str, keys: list[str],
) -> DataFrame:  # fmt: skip
    plain = [plain_name(name) for name in header]
    for key in keys:
        if plain.count(plain_name(key)) > 1:
            raise InputError(f"{setting}: the header has two columns called {key!r}. Keep one.")
    names = [name if plain[at] and plain[at] not in plain[:at] else f"_c{at}" for at, name in enumerate(header)]
    frame = spark.read.options(**options).schema(_texts([*names, MALFORMED])).csv(path)
    cells, text = [quoted(name) for name in names], F.col(MALFORMED)
    named = [F.lower(F.btrim(cell, F.lit(f'{BYTE_ORDER_MARK}" '))) for cell in cells]
    place = min(plain.index(key) for key in map(plain_name, keys) if key in plain)

    # Each file of a folder has a header, and so has each part of a file that was joined from several.
    is_header = reduce(and_, (cell.eqNullSafe(name) for cell, name in zip(named, plain, strict=True) if name))
    is_blank = F.coalesce(*cells, F.lit(None)).isNull()
    is_title = F.btrim(F.concat_ws("", *cells), F.lit(BYTE_ORDER_MARK)).isin(
        ["".join(cell.strip() for cell in title[: len(names)]) for title in titles]
    )
    frame = frame.where(~(is_header | is_blank | is_title if titles else is_header | is_blank))

    in_another_order = named[place].isin(plain) & F.array_contains(
        F.array(*named[:place], *named[place + 1 :], F.lit("")), plain[place]
    )
    swallows_rows = text.isNotNull() & F.btrim(text, F.lit("\r\n")).contains("\n") & cells[-1].isNull()
    for cell in cells[place], cells[-1]:
        swallows_rows |= cell.contains("\n") & cell.contains(options["sep"]) & cell.endswith("\n")
    row = F.concat_ws(options["sep"], *cells)
    checked = refusing(
        cells[place], in_another_order, f"{setting}: the files' headers differ. One is {{}}. Give all the same.", row
    )
    checked = refusing(checked, swallows_rows, f"{setting}: a quote is never closed in the row {{}}. Mend it.", row)
    # A short row only lacks values. In a long one, such as with a bare comma in a title, they are in wrong columns.
    wider = _texts([f"c{at}" for at in range(len(names) + 1)]).simpleString()
    parsing = {name: str(value) for name, value in options.items() if name in ("sep", "quote", "escape")}
    is_long = F.trim(F.from_csv(F.btrim(text, F.lit("\r\n")), wider, parsing)[f"c{len(names)}"]) != ""
    return frame.withColumns({names[place]: checked, MALFORMED: F.when(text.isNotNull() & is_long, example(text))})


def _texts(names: list[str]) -> StructType:
    return StructType([StructField(name, StringType()) for name in names])
