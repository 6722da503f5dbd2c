"""Folders and exports that Spark alone would misread without a word."""

import unicodedata
import uuid

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logs import frame
from test_files import CLEAN, EXPECTED, TIMES, csv, read, saved

from sparkugc import Community, InputError
from sparkugc.config.loading import parse_settings
from sparkugc.data.reading.inputs import read_inputs
from sparkugc.data.spelling import compare_spelling

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
TIMED = CLEAN.assign(timestamp=TIMES)


def community(spark, **sources):
    given = {name: {"path": str(path)} for name, path in sources.items()}
    return Community(spark=spark, settings={"input": given}, date="2024-06-01")


def parquet(folder, name, table):
    return saved(folder, name, table.to_parquet(index=False))


@pytest.mark.parametrize(
    "names",
    [
        ("a.parquet", "late/b.parquet", "late/very late/c.parquet"),
        ("day=1/a.csv", "day=2/again/b.csv", "_old [1]*/c.csv"),
        ("2024/day=1/a.jsonl", "2025/day=1/hour=2/b.csv", "c.parquet"),
    ],
)
def test_a_folder_is_read_with_all_its_files_and_without_the_unfinished_ones(spark, tmp_path, names):
    for name, row in zip((*names, "_temporary/0/a.csv", ".trash/a.csv"), (0, 1, 2, 0, 0), strict=True):
        rows, writers = CLEAN[row : row + 1], {"csv": csv, "parquet": pd.DataFrame.to_parquet}
        write = writers.get(name.rpartition(".")[2], lambda table: table.to_json(orient="records", lines=True))
        saved(tmp_path, name, write(rows))
    assert read(spark, tmp_path) == EXPECTED


def test_partitions_keep_their_values_at_any_depth(spark, tmp_path):
    rows = CLEAN.assign(user_id=["a/b c", "50%+1", "é=:"])
    for (user, row), folder in zip(
        rows.set_index("user_id").iterrows(), ("a%2Fb c", "50%25+1", "é%3D%3A"), strict=True
    ):
        parquet(tmp_path, f"{'x/' * len(user)}user_id={folder}/late/part.parquet", row.to_frame().T)
    assert {row[:2] for row in read(spark, tmp_path)} == set(zip(rows.user_id, rows.item_id, strict=True))


@pytest.mark.parametrize("first", [0, 1, 2])
def test_parquet_files_are_each_read_in_their_own_unit_and_zone(spark, tmp_path, first):
    forms = [TIMES.dt.tz_localize(None).dt.as_unit("ns"), TIMES.dt.as_unit("us"), TIMES.dt.as_unit("ns")]
    for row, times in enumerate(forms):
        parquet(tmp_path, f"{(row - first) % 3}.parquet", CLEAN.assign(timestamp=times)[row : row + 1])
    parquet(tmp_path, "00-empty.parquet", pd.DataFrame())
    assert read(spark, tmp_path) == EXPECTED


def test_parquet_days_with_integer_and_float_ids_are_one_table(spark, tmp_path):
    for day, kind in enumerate(("int32", "float64", "int64")):
        parquet(tmp_path, f"{day}.parquet", pd.DataFrame({"user_id": [17], "item_id": [day]}, dtype=kind))
    assert read(spark, tmp_path) == [(17, day, None) for day in range(3)]


def test_unused_parquet_columns_of_types_that_spark_refuses_do_no_harm(spark, tmp_path):
    nested = "struct_pack(id := item_id, trace := uuid()) AS post"
    others = "uuid() AS event, [uuid()] AS many, INTERVAL 1 DAY AS span, TIME '12:00' AS clock"
    duckdb.from_df(CLEAN).select(f"{others}, {nested}, user_id, timestamp").write_parquet(str(tmp_path / "a.parquet"))
    assert read(spark, tmp_path, item="post.id") == EXPECTED


def test_parquet_uuids_serve_as_ids(spark, tmp_path):
    ids = pa.array([uuid.UUID(UUID).bytes], pa.uuid())
    pq.write_table(pa.table({"user_id": ids, "item_id": [1]}), tmp_path / "a.parquet")
    assert read(spark, tmp_path) == [(UUID, 1, None)]


@pytest.mark.parametrize(
    ("mark", "name"),
    [("_delta_log/0.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_no_path_reads_the_files_of_a_table_as_plain_ones(spark, tmp_path, mark, name):
    file = parquet(tmp_path, "lake/events/day=1/a.parquet", TIMED)
    saved(tmp_path, f"lake/events/{mark}", "{}")
    for path in (tmp_path / "lake/events/day=*", tmp_path / "lake/events", tmp_path / "lake", file):
        with pytest.raises(InputError, match=f"events is a table in the {name} format"):
            read(spark, path, format="parquet")
    with pytest.raises(InputError, match=name):
        Community(spark=spark, settings={"input": {"interactions": {"query": f"SELECT * FROM parquet.`{file}`"}}})


TITLES = [
    'He said "no", twice',
    'a 5", b',
    '"Quoted" at first',
    "C:\\dir, too\\",
    '{"a": "\\"b\\"", "c": 1}',
    'x\n"y", z',
]


@pytest.mark.parametrize("titles", [TITLES, TITLES[1:2], TITLES[3:5]])
def test_csv_from_spark_and_from_databases_keeps_all_rows_with_quotes_in_their_titles(spark, tmp_path, titles):
    rows = pd.DataFrame({"user_id": "u", "title": titles, "item_id": [f"i{n}" for n in range(len(titles))]})
    frame(spark, rows).coalesce(1).write.csv(str(tmp_path / "commas/spark"), header=True)
    saved(tmp_path, "commas/postgres.csv", csv(rows))
    saved(tmp_path, "commas/mysql.csv", csv(rows, quoting=1, doublequote=False, escapechar="\\"))
    assert read(spark, tmp_path / "commas") == sorted([("u", item, None) for item in rows.item_id] * 3)


def test_a_dump_that_quotes_nothing_keeps_a_title_that_opens_a_quote(spark, tmp_path):
    text = 'user_id|title|item_id\na|"Open|x\nb|plain|y\nc|12" wide|z\n'
    assert [row[:2] for row in read(spark, saved(tmp_path, "a.txt", text))] == [("a", "x"), ("b", "y"), ("c", "z")]
    with pytest.raises(InputError, match="never closed"):
        read(spark, saved(tmp_path, "a.csv", text.replace("|", ",")))


def test_a_query_that_would_pass_over_a_subfolder_is_refused(spark, tmp_path):
    for name in ("a.parquet", "more/b.parquet"):
        parquet(tmp_path, name, CLEAN)
    with pytest.raises(InputError, match=r"pass over 1 file.*more/b"):
        Community(spark=spark, settings={"input": {"interactions": {"query": f"SELECT * FROM parquet.`{tmp_path}`"}}})


def test_a_pattern_leaves_out_unfinished_files_and_a_column_may_be_missing_from_old_ones_on_request(spark, tmp_path):
    parquet(tmp_path, "_temporary/a.parquet", CLEAN)
    parquet(tmp_path, "_logs_2023/a.parquet", CLEAN.assign(_source_file="a"))
    assert read(spark, tmp_path / "*/*") == EXPECTED
    parquet(tmp_path, "old/a.parquet", CLEAN[["user_id"]][:1])
    with pytest.raises(InputError, match=r"no column 'item_id'.*old/a.parquet"):
        read(spark, tmp_path)
    events = read_inputs(
        spark,
        parse_settings({"input": {"interactions": {"path": str(tmp_path), "options": {"mergeSchema": True}}}}),
        {},
    ).events
    assert events.where("item_id IS NULL").count() == 1


def test_a_file_with_another_separator_than_the_rest_is_refused(spark, tmp_path):
    saved(tmp_path, "a.csv", csv(pd.concat([CLEAN] * 20)))
    saved(tmp_path, "b.csv", csv(CLEAN[:1], sep=";"))
    with pytest.raises(InputError, match="headers differ"):
        read(spark, tmp_path)


@pytest.mark.parametrize(("usual", "other"), [("17", "17.0"), ("17", "18.0"), (UUID, UUID.upper()), ("u17", '"u17 "')])
def test_a_day_that_spells_ids_otherwise_is_refused_with_its_file(spark, tmp_path, usual, other):
    saved(tmp_path, "log/monday.csv", f"user_id,item_id\n{usual},x\n")
    saved(tmp_path, "log/tuesday.csv", f"user_id,item_id\n{other},y\n")
    excluded = saved(tmp_path, "excluded.csv", f"user_id\n{usual}\n")
    with pytest.raises(InputError, match=rf"'{other.strip('"')}' in \S+tuesday.csv"):
        community(spark, interactions=tmp_path / "log", excluded_users=excluded)


def test_marks_for_missing_values_are_dropped_and_counted(spark, tmp_path):
    rows = [f"{n % 20},{n}" for n in range(40)] + ["1,\\N", "2,NULL", "3,NA", "\\N,1", "NULL,2", "NA,3"]
    events = saved(tmp_path, "events.csv", "\n".join(["user_id,item_id", *rows]))
    marks = ["\\N", "NULL", "NA", "7"]
    listed = [f"{n},{marks[n % 4]},{marks[n % 2]}" for n in range(40)]
    items = saved(tmp_path, "items.csv", "\n".join(["item_id,creator_id,created_at", *listed]))
    with community(spark, interactions=events, items=items) as found:
        assert found.dataset.dropped == {"no_item_id": 3, "no_user_id": 3, "own_item": 2}
        assert {row.user_id for row in found.dataset.users.collect()} == set(map(str, range(20)))


def test_among_names_a_word_for_nothing_is_a_person(spark, tmp_path):
    names = ["nan", "None", "NA", "null", "alice", "bob7", "2", "2.0"]
    events = saved(tmp_path, "events.csv", csv(pd.DataFrame({"user_id": names, "item_id": "x"})))
    excluded = saved(tmp_path, "excluded.csv", "user_id\nnull\n")
    with community(spark, interactions=events, excluded_users=excluded) as found:
        assert {row.user_id for row in found.dataset.users.collect()} == set(names) - {"null"}


@pytest.mark.parametrize(
    ("column", "wrong", "time", "message"),
    [
        ("timestamp", 2000, "timestamp_millis(1700000000 + id)", "2,000 of 2,000 rows .* January 1970"),
        ("timestamp", 50, "timestamp_micros(1700000000 + id)", "50 of 2,000 rows .* January 1970"),
        ("timestamp", 50, "timestamp_seconds(1700000000000 + id)", "after the year 9999"),
        ("timestamp", 2000, "timestamp_seconds(0)", "every row .* January 1970"),
        ("created_at", 50, "timestamp_millis(1700000000 + id)", r"created_at: 50 of 2,000 rows"),
        ("timestamp", 2, "timestamp_millis(1700000000 + id)", None),
        ("created_at", 500, "timestamp_seconds(1)", None),
    ],
)
def test_times_in_a_wrong_unit_are_refused_and_stray_ones_dropped(spark, column, wrong, time, message):
    times = dict.fromkeys(("timestamp", "created_at"), "timestamp_seconds(1700000000)")
    times[column] = f"IF(id < {wrong}, {time}, {times[column]})"
    events = spark.range(2000).selectExpr("id % 9 AS user_id", "id AS item_id", f"{times['timestamp']} AS timestamp")
    items = spark.range(2000).selectExpr("id AS item_id", "1 AS creator_id", f"{times['created_at']} AS created_at")
    if message:
        with pytest.raises(InputError, match=message):
            Community(events, items)
    else:
        with Community(events, items) as found:
            assert found.dataset.dropped.get("no_time", 0) == wrong * (column == "timestamp")


@pytest.mark.parametrize(
    ("known", "named", "misspelt"),
    [
        ([UUID, "b"], [UUID.upper(), "b"], UUID.upper()),
        ([UUID], [f"{{{UUID.replace('-', '')}}}"], f"{{{UUID.replace('-', '')}}}"),
        (["7", "8"], ["007", "8", "99"], "007"),
        (["7", "8"], ["7.0", "8"], "7.0"),
        ([1234, 8], ["1,234", "8"], "1,234"),
        (["José"], [unicodedata.normalize("NFD", "José")], unicodedata.normalize("NFD", "José")),
        (["abc", "abd"], ["t3_abc"], "t3_abc"),
        (["u17", "u18"], ["17"], "17"),
        (["alice", "bob"], ["alice", "u/bob"], "u/bob"),
        (["Ann", "Bob", "mary_j", "maryj"], ["Ann", "BOB"], "BOB"),
        (["post-1", "post-2"], ["1"], "1"),
        (["u17", "u18"], ["u19", "ghost", "999"], None),
        (["bob", "1"], ["spam_bob"], None),
        (["ann", "johnsmith"], ["ann", "john_smith"], None),
        ([1, 2], ["-1"], None),
        (["aB", "Ab", "cD"], ["aB", "Cd"], None),
    ],
)
def test_another_spelling_is_told_from_an_unknown_id(spark, known, named, misspelt):
    found = compare_spelling(*(frame(spark, pd.DataFrame({"id": ids})) for ids in (named, known))).misspelt
    assert (found and found[0]) == misspelt


@pytest.mark.parametrize(
    ("rule", "row"),
    [
        ("excluded_users", {"user_id": UUID.upper()}),
        ("blocked_items", {"item_id": "1,234"}),
        ("blocked_creators", {"user_id": "b", "creator_id": UUID.upper()}),
    ],
)
def test_a_rule_in_another_spelling_is_refused_even_beside_rows_that_apply(spark, rule, row):
    events = frame(spark, pd.DataFrame({"user_id": [UUID, "b", "c"], "item_id": [1234, 5, 5]}))
    named = pd.DataFrame([row, {"user_id": "c", "creator_id": "b", "item_id": "5"}])[list(row)]
    with pytest.raises(InputError, match=f"input.{rule} names the .* which the input spells"):
        Community(events, **{rule: frame(spark, named)})
