"""Files as people save them: each reads like the clean one, or is refused with its cause."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkugc import Community
from sparkugc.config.loading import parse_settings
from sparkugc.data.reading.faults import explained
from sparkugc.data.reading.inputs import read_inputs, reading_settings
from sparkugc.engine.session import sql_settings
from sparkugc.errors import InputError

ROWS = [
    ("José", "007", "2024-03-09 23:59:59"),
    ('a "b", c', "7", "2024-03-10 00:00:00"),
    ("user_id", "x;y", "2023-12-31 08:30:00"),
]
CLEAN = pd.DataFrame(ROWS, columns=["user_id", "item_id", "timestamp"])
ZONE = "Asia/Tokyo"
TIMES = pd.to_datetime(CLEAN.timestamp).dt.tz_localize(ZONE).dt.as_unit("ns")
EXPECTED = sorted(zip(CLEAN.user_id, CLEAN.item_id, TIMES.astype("int64") // 1000, strict=True))


def csv(table=CLEAN, **options):
    return table.to_csv(**{"index": False} | options)


def read(spark, path, **source):
    settings = parse_settings({"timezone": ZONE, "input": {"interactions": {"path": str(path), **source}}})
    events = read_inputs(spark, settings, {}).events
    with sql_settings(spark, reading_settings(settings)), explained("input.interactions"):
        return sorted(map(tuple, events.select("user_id", "item_id", "time").collect()))


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


TEXTS = {
    "semicolons.csv": csv(sep=";"),
    "tabs.txt": csv(sep="\t"),
    "excel.csv": "\ufeff" + csv(lineterminator="\r\n", quoting=1) + ",,\r\n",
    "mixed-line-ends.csv": csv(CLEAN[:1], lineterminator="\r\n") + csv(CLEAN[1:], header=False),
    "old-mac.csv": csv(lineterminator="\r"),
    "blank-lines.csv": "\n" + csv().replace("\n", "\n\n"),
    "spaces.csv": csv(sep="|", header=[" User_ID ", "ITEM_ID", " Timestamp"]).replace("|", " | "),
    "prose.tsv": csv(CLEAN.assign(**{"body, if any": "Hello, world\n"}), sep="\t"),
    "prose.csv": csv(CLEAN.assign(body="Hello, world\nWell, yes, no, maybe\n")),
    "index.csv": csv(index=True),
    "title.csv": "sep=;\nLikes, exported in March\n\n" + csv(sep=";"),
    "joined.csv": csv(CLEAN[:1]) + "\ufeff" + csv(CLEAN[1:]),
    "trailing.csv": csv(CLEAN[:0]) + csv(header=False).replace("\n", ",\n"),
    "unused-latin-1.csv": csv(CLEAN.assign(title="?")).encode().replace(b"?", b"\xe9"),
    "zipped.CSV.gz": gzip.compress(csv(sep=";").encode()),
    "seconds.csv": csv(CLEAN.assign(timestamp=TIMES.astype("int64") // 10**9)),
    "zones.csv": csv(CLEAN.assign(timestamp=TIMES.dt.tz_convert("Europe/Paris").map(pd.Timestamp.isoformat))),
    "lines.jsonl": "\ufeff"
    + CLEAN.assign(timestamp=TIMES.astype("int64") // 10**6).to_json(orient="records", lines=True),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_file_reads_like_the_clean_one(spark, tmp_path, name):
    assert read(spark, saved(tmp_path, name, TEXTS[name])) == EXPECTED


@pytest.mark.parametrize("has_zone", [True, False])
@pytest.mark.parametrize("unit", ["ns", "ms"])
def test_parquet_times_from_pandas_keep_their_meaning(spark, tmp_path, unit, has_zone):
    times = (TIMES if has_zone else TIMES.dt.tz_localize(None)).dt.as_unit(unit)
    CLEAN.assign(timestamp=times).to_parquet(tmp_path / "events.parquet")
    assert read(spark, tmp_path / "events.parquet") == EXPECTED


def test_nested_columns_and_names_with_spaces_or_dots_are_reached_and_a_nested_time_is_noticed(spark, tmp_path):
    event = pa.StructArray.from_arrays([pa.array(CLEAN.item_id), pa.array(TIMES)], ["post id", "when"])
    pq.write_table(pa.table({"the.user`; --": CLEAN.user_id, "event": event}), file := tmp_path / "events.parquet")
    names = {"user": "The.User`; --", "item": "event.post id"}
    assert read(spark, file, time="event.when", **names) == EXPECTED
    with pytest.raises(InputError, match=r"column 'event\.when' holds times"):
        read(spark, file, **names)


def test_a_folder_of_partitions_takes_its_format_from_its_files(spark, tmp_path):
    for item, rows in CLEAN.groupby("item_id"):
        saved(tmp_path, f"item_id={item}/part.csv.gz", gzip.compress(csv(rows).encode()))
    saved(tmp_path, "_SUCCESS", "{}")
    assert read(spark, tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message", "remedy"),
    [
        ("a.csv", csv().encode("cp1252"), "not UTF-8: it holds 'Jos.*encoding", {"options": {"encoding": "cp1252"}}),
        ("a.csv", csv().encode("utf-16"), 'encoding = "UTF-16"', {"options": {"encoding": "UTF-16"}}),
        (
            "a.csv",
            csv(header=False),
            "no column 'item_id'",
            {"options": {"header": False}, "user": "_c0", "item": "_c1", "time": "_c2"},
        ),
        ("a.json", json.dumps(CLEAN.to_dict("records"), indent=1), "multiLine", {"options": {"multiLine": True}}),
        ("a.data", csv(), "`format`", {"format": "csv"}),
        ("a.csv", "a,x\nb,y\n", "no header names.*\n.*header = false", None),
        ("a.xlsx", "PK", "Save the table as CSV", None),
        ("a.csv", "", "empty", None),
        ("a.csv", "user_id,item_id\n1.23457E+17,x\n", r"floats such as '1\.23457E\+17'", None),
        ("a.csv", f"user_id,item_id\n{'u' * 3000},x\n", "limit of 2,048 bytes", None),
        ("a.csv", 'user_id,item_id,title\na,"x,t\nb,y,t\n', "quote is never closed", None),
        ("a.csv", 'user_id,item_id,title\na,x,"t\nb,y,t\n', "quote is never closed", None),
        ("a.csv", 'user_id,item_id,title\na,x,"t\nb,y,t', "quote is never closed", None),
        ("a.csv", 'user_id,item_id,title\na,x,"Broken\nb,y,t\nc,z,"Good"\n', "quote is never closed", None),
        ("a.csv", "user_id,item_id,n\na,x,1\nuser_id,n,item_id\nb,2,y\n", "headers differ", None),
        ("a.jsonl", CLEAN.to_json(orient="records", lines=True).encode("utf-16"), "as UTF-8", None),
        ("a.csv", "user_id,item_id\na,x\nitem_id,user_id\ny,b\n", "headers differ", None),
        ("a.jsonl", '{"user_id": 9007199254740993.0, "item_id": 1}', "may have lost digits", None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_doubtful_file_is_refused_with_what_resolves_it(spark, tmp_path, name, content, message, remedy):
    file = saved(tmp_path, name, content)
    with pytest.raises(InputError, match=message):
        read(spark, file)
    if remedy:
        assert read(spark, file, **remedy) == EXPECTED


def test_a_time_format_says_which_number_is_the_day(spark, tmp_path):
    file = saved(tmp_path, "a.csv", csv(CLEAN.assign(timestamp=TIMES.dt.strftime("%d/%m/%Y %H:%M:%S"))))
    assert {time for _, _, time in read(spark, file)} == {None}
    assert read(spark, file, time_format="dd/MM/yyyy HH:mm:ss") == EXPECTED
    with pytest.raises(InputError, match="time_format"):
        read(spark, file, time_format="%d/%m/%Y jj")


def test_json_lines_are_refused_under_an_option_that_would_read_only_the_first(spark, tmp_path):
    CLEAN.to_json(tmp_path / "a.json", orient="records", lines=True)
    source = {"path": str(tmp_path / "a.json"), "options": {"multiLine": True}}
    with pytest.raises(InputError, match="Drop multiLine"):
        Community(spark=spark, settings={"input": {"interactions": source}})
