from datetime import datetime

import pandas as pd
import pytest
from logs import frame

from sparkugc import Community, InputError


def pairs(community):
    return {tuple(row) for row in community.dataset.with_ids(community.dataset.pairs.select("user", "item")).collect()}


def read(spark, date=None, timezone="UTC", **inputs):
    with Community(spark=spark, date=date, settings={"input": inputs, "timezone": timezone}) as community:
        return pairs(community)


def csv(folder, text, name="events.csv"):
    (folder / name).write_text(text)
    return {"path": str(folder / name)}


def test_64_bit_ids_stay_distinct_and_keep_their_type(spark):
    ids = [1, 2**32 + 1, 2**53, 2**53 + 1, -(2**63)]
    with Community(frame(spark, pd.DataFrame({"user_id": ids, "item_id": ids}))) as community:
        assert pairs(community) == set(zip(ids, ids, strict=True))


def test_csv_ids_are_text(spark, tmp_path):
    assert read(spark, interactions=csv(tmp_path, "user_id,item_id\n007,7\n7,007\n")) == {("007", "7"), ("7", "007")}


def test_ids_become_text_where_two_tables_disagree(spark):
    events = frame(spark, pd.DataFrame({"user_id": [1, 2], "item_id": [2**53 + 1, 5]}))
    items = frame(spark, pd.DataFrame({"item_id": [str(2**53 + 1), "5"], "creator_id": [2.0, None]}))
    with Community(events, items, settings={"model": {"name": "popularity"}}) as community:
        assert pairs(community) == {(1, str(2**53 + 1)), (2, "5")}
        assert [row[1:3] for row in community.table("fallback").collect()] == [("5", None), (str(2**53 + 1), 2)]


def test_a_catalog_table_and_a_query_are_read(spark, tmp_path):
    frame(spark, pd.DataFrame({"who": ["a", "b"], "what`s. this": ["x", "y"]})).write.saveAsTable(
        "likes", path=str(tmp_path / "t")
    )
    try:
        assert read(spark, interactions={"table": "default.likes", "user": "who", "item": "what`s. this"}) == {
            ("a", "x"),
            ("b", "y"),
        }
        query = "SELECT who AS user_id, named_struct('id', 1) AS post FROM likes WHERE who = 'a'; "
        assert read(spark, interactions={"query": query, "item": "post.id"}) == {("a", 1)}
        with pytest.raises(InputError, match=r"input\.interactions\.query"):
            read(spark, interactions={"query": "DROP TABLE likes"})
    finally:
        spark.sql("DROP TABLE likes")


@pytest.mark.parametrize(
    ("before", "at"),
    [
        ("TIMESTAMP_NTZ '2024-03-09 23:59:59.999999'", "TIMESTAMP_NTZ '2024-03-10 00:00:00'"),
        ("TIMESTAMP '2024-03-09 14:59:59Z'", "TIMESTAMP '2024-03-09 15:00:00Z'"),
        ("DATE '2024-03-09'", "DATE '2024-03-10'"),
        ("'2024-03-09T23:59:59'", "'2024-03-09T16:00:00+01:00'"),
        ("1709996399", "1709996400"),
        ("'1709996399999'", "'1709996400000'"),
    ],
)
def test_a_run_sees_only_events_from_before_its_date_begins(spark, before, at):
    query = f"SELECT * FROM VALUES (1, 1, {before}), (2, 2, {at}) AS t(user_id, item_id, timestamp)"
    zone = spark.conf.get("spark.sql.session.timeZone")
    assert read(spark, "2024-03-10", "Asia/Tokyo", interactions={"query": query}) == {(1, 1)}
    assert spark.conf.get("spark.sql.session.timeZone") == zone


def test_items_count_once_created_or_consumed_and_only_listed_ones_are_shown(spark):
    early, late = datetime(2024, 1, 1), datetime(2024, 6, 1)
    events = [
        ("a", "unlisted", early),
        ("b", "unlisted", early),
        ("a", "misdated", early),
        ("a", "misdated", early),
        ("z", "future", late),
    ]
    items = [("misdated", "c", late), ("quiet", "d", early), ("future", "e", late)]
    frames = (
        frame(spark, pd.DataFrame(events, columns=["user_id", "item_id", "timestamp"])),
        frame(spark, pd.DataFrame(items, columns=["item_id", "creator_id", "created_at"])),
    )
    with Community(*frames, date="2024-03-01", settings={"model": {"name": "popularity"}}) as community:
        assert sorted(community.table("popularity").collect()) == [("misdated", 1, 2), ("unlisted", 2, 2)]
        assert [row.item_id for row in community.table("fallback").collect()] == ["misdated", "quiet"]
        lists = community.table("recommendations").toPandas()
    assert set(lists.user_id) == {"a", "b", "c", "d"}
    assert set(lists.item_id) == {"misdated", "quiet"}


def test_a_few_bad_rows_are_dropped_counted_and_reported(spark, tmp_path, caplog):
    rows = [f"u{n},i{n},2024-01-01" for n in range(30)] + [
        ",i1,2024-01-01",
        "  ,i1,2024-01-01",
        "u1,,2024-01-01",
        "u1,i2,soon",
    ]
    source = csv(tmp_path, "\n".join(["user_id,item_id,timestamp", *rows]))
    with Community(spark=spark, settings={"input": {"interactions": source}}) as community:
        assert community.dataset.dropped == {"no_user_id": 2, "no_item_id": 1, "no_time": 1}
        assert community.dataset.log.pair_count == 30
    assert "2 of 34 rows have a null or blank user id" in caplog.text


@pytest.mark.parametrize(
    ("events", "items", "message"),
    [
        ("user_id,item_id,event_ts\na,x,2024-01-01", None, "column 'event_ts' holds times"),
        ("user_id,item_id,created_utc\na,x,1709996399", None, "column 'created_utc' holds times"),
        ("user_id,item_id,timestamp\na,x,01/02/2024", None, "such as '01/02/2024'.*time_format"),
        ("user_id,item_id,timestamp\na,x,12:30", None, "such as '12:30'"),
        ("user_id,item_id,timestamp\na,x,202403092359", None, "such as '202403092359'"),
        ("user_id,item_id\na,x", "item_id,title,creator_id,gone\nx,Hello, world,b,\ny,,a,", "more fields than"),
        ("user_id,item_id,timestamp\na,x,45292.5", None, "a spreadsheet's days"),
        ("user_id,item_id\na,x", "item_id,creator_id,created_at\nx,b,45292.5", "created_at .* a spreadsheet's days"),
        ("user_id,item_id\na,x,y\nb,z", None, "1 of 2 rows have .* more fields than the header, such as 'a,x,y"),
        ("user_id,item_id,timestamp\na,x,2999-01-01", None, "all 1 events are later"),
        ("user_id,item_id\na,x", "item_id,creator_id\nx,b\nx,c", "'x' has 'b' and 'c'"),
        ("user_id,item_id\na,x", "item_id,creator_id\nt3_x,b", "such as 'x'.*such as 't3_x'"),
        ("user_id,item_id\na,x", "item_id,creator_id\nx,a", "train.own_items"),
        ("user_id,item_id\n1,x\n2,y", "item_id,creator_id\nx,2.0\ny,", "such as '2.0'.*not as floats"),
        ("user_id,item_id\na,x", "item_id,author\nx,b", "input.items.creator: .* no column 'creator_id'"),
    ],
)
def test_input_that_would_give_wrong_lists_is_refused(spark, tmp_path, events, items, message):
    with pytest.raises(InputError, match=message):
        read(spark, interactions=csv(tmp_path, events), items=items and csv(tmp_path, items, "items.csv"))


def test_a_preference_outside_0_to_1_is_refused(spark, tmp_path):
    preferences = csv(tmp_path, "user_id,smoothing\na,1.5", "preferences.csv")
    with pytest.raises(InputError, match=r"user 'a' has smoothing '1\.5'"):
        read(spark, interactions=csv(tmp_path, "user_id,item_id\na,x"), preferences=preferences)


def test_a_quoted_line_break_stays_inside_its_row(spark, tmp_path):
    items = csv(tmp_path, 'item_id,title,creator_id\r\nx,"one ""a""\r\ntwo",b\r\n', "items.csv")
    settings = {"input": {"interactions": csv(tmp_path, "user_id,item_id\na,x"), "items": items}}
    with Community(spark=spark, settings=settings) as community:
        assert community.dataset.items.select("item_id", "creator_id").collect() == [("x", "b")]


def test_rows_that_do_not_fit_their_format_are_counted_and_in_a_ban_refused(spark, tmp_path):
    events = [f'{{"user_id": "u{n}", "item_id": "i{n}"}}' for n in range(10)]
    items = ["item_id,title,creator_id", *(f"i{n},,u{n + 1}" for n in range(9)), "i9,Hello, world,u0"]
    sources = {
        "interactions": csv(tmp_path, "\n".join([*events, '{"user_id": "u1", "ite']), "events.jsonl"),
        "items": csv(tmp_path, "\n".join(items), "items.csv"),
    }
    with Community(spark=spark, settings={"input": sources}) as community:
        assert community.dataset.dropped == {"malformed": 1, "items_malformed": 1}
        assert "world" not in {row.user_id for row in community.dataset.users.collect()}
    with pytest.raises(InputError, match=r"input\.blocked_items: the row 'i1,i2"):
        read(spark, **sources, blocked_items=csv(tmp_path, "item_id\ni1,i2\n", "blocked.csv"))


def test_ids_that_hardly_match_are_reported_with_examples(spark, tmp_path, caplog):
    events = csv(tmp_path, "\n".join(["user_id,item_id", *(f"u{n},{n:03}" for n in range(103))]))
    items = csv(tmp_path, "\n".join(["item_id,creator_id", *(f"{n},user-{n}" for n in range(103))]), "items.csv")
    with pytest.raises(InputError, match=r"only 3 of the 103 consumed items.*'000'.*'0'"):
        read(spark, interactions=events, items=items)
    items = csv(tmp_path, "item_id,creator_id\n001,user-two", "items.csv")
    read(spark, interactions=events, items=items, excluded_users=csv(tmp_path, "user_id\nghost", "excluded.csv"))
    assert "such as 'user-two', and consumers such as 'u0'" in caplog.text
    assert "input.excluded_users names no known user_id. Its ids are like 'ghost'" in caplog.text


def test_a_sample_holds_whole_users_whatever_the_type_of_their_ids(spark):
    events = spark.range(3000).selectExpr("id % 300 AS user_id", "id div 7 AS item_id")
    items = spark.range(2000).selectExpr("id AS item_id", "id + 1000 AS creator_id")
    settings = {"input": {"interactions": {"sample_users": 0.2}}, "model": {"name": "popularity"}}
    with Community(events, items, settings=settings) as community:
        found, readers = pairs(community), community.dataset.targets.count()
    users = {user for user, _ in found}
    assert 40 < len(users) < 80
    assert found == {tuple(row) for row in events.collect() if row.user_id in users}
    assert readers == pytest.approx(0.2 * 2300, rel=0.2)
    with Community(events.selectExpr("string(user_id)", "item_id"), settings=settings) as community:
        assert {int(user) for user, _ in pairs(community)} == users


def test_an_unknown_input_is_not_ignored(spark):
    with pytest.raises(InputError, match="Did you mean 'preferences'"):
        Community(spark.range(1), preference=spark.range(1))
