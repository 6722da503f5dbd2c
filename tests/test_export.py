"""The export, against real servers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from commands import command, current, latest
from processes import free_port, wait_until
from servers import PASSWORD, Postgres, Redis
from traces import GONE, erased, named_log, traces

from sparkugc import InputError
from sparkugc.config.loading import parse_settings
from sparkugc.engine.spark import SparkEngine
from sparkugc.errors import ExportError
from sparkugc.output.export import postgres as to_postgres
from sparkugc.output.storage import open_storage

DAY, LENGTH = "2023-12-31", 50
# What CSV, COPY, SQL or a key's pattern might take for something else.
ODD_IDS = ["", "NULL", "\\N", "\\.", 'a"b,c', "line\r\nbreak", "'; DROP TABLE x; --", "{user_id}", "%s", "*", "日本"]


@pytest.fixture(scope="module")
def started():
    with Postgres() as postgres, Redis() as redis:
        yield postgres, redis


@pytest.fixture
def servers(started, monkeypatch):
    for server in started:
        monkeypatch.setenv(server.variable, PASSWORD)
        server.clear()
    return started


@pytest.fixture(params=[0, 1], ids=["postgres", "redis"])
def server(servers, request):
    return servers[request.param]


@pytest.fixture
def export(spark, tmp_path, monkeypatch):
    """Gives a function that exports these users' lists of one version. Its files are cut within lists."""
    monkeypatch.setattr("sparkugc.engine.spark.BYTES_FOR_A_TASK", 1)
    storage = open_storage(spark, str(tmp_path))

    def export_version(server, version, users, in_place=True):
        rows = pd.MultiIndex.from_product([users, np.int32(range(1, LENGTH + 1))], names=["user_id", "rank"])
        rows = rows.to_frame(index=False).assign(item_id=lambda rows: version + rows["rank"].astype(str))
        (tmp_path / version).mkdir(exist_ok=True)
        for number, piece in enumerate(np.split(rows.index, [LENGTH + 7, LENGTH + 20, len(rows) // 2 + 3])):
            rows.loc[piece].to_parquet(tmp_path / version / f"{number}.parquet", index=False)
        table = storage.stored_table(version)
        chosen = getattr(parse_settings({"export": {server.name: {"url": server.url}}}).export, server.name)
        with closing(SparkEngine(spark)) as engine:
            tables = {"recommendations": table if in_place else type(table)(table.read, None)}
            import_module(f"sparkugc.output.export.{server.name}").export(engine, chosen, tables)

    return export_version


def whole(version):
    return [f"{version}{rank}" for rank in range(1, LENGTH + 1)]


def numbered(count):
    return [f"u{number:05}" for number in range(count)]


def test_a_reader_gets_the_old_list_or_the_new_and_a_user_without_one_goes(server, export):
    users, seen, done = [*ODD_IDS, *numbered(2000)], set(), threading.Event()
    export(server, "old", users)

    def poll():
        while not done.is_set():
            seen.update(tuple(server.lists(user)) for user in (users[1], users[1005], users[-2]))

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(poll)
        try:
            export(server, "new", users[:-1])
            wait_until(lambda: tuple(whole("new")) in seen or reader.done())
        finally:
            done.set()
    reader.result()
    assert seen == {tuple(whole("old")), tuple(whole("new"))}
    assert [server.lists(user) for user in (*ODD_IDS, *users[1003:1008], users[-1])] == [whole("new")] * 16 + [[]]


@pytest.mark.slow
def test_a_server_that_dies_halfway_has_whole_lists_and_the_export_can_be_repeated(server, export):
    users = numbered(20_000)
    export(server, "old", users)

    def has_begun():
        if server.name == "redis":
            return server.lists(users[3]) == whole("new")
        return server.query("SELECT 1 FROM pg_stat_progress_copy WHERE tuples_processed > 0")

    with ThreadPoolExecutor(1) as pool:
        killer = pool.submit(lambda: wait_until(has_begun) and server.kill())
        with pytest.raises(Exception, match=r"(?i)connection|socket"):
            export(server, "new", users)
    killer.result()
    server.start()
    found = {tuple(server.lists(user)) for user in users[1::500]}
    assert tuple(whole("old")) in found <= {tuple(whole("old")), tuple(whole("new"))}
    export(server, "new", users, in_place=False)
    assert {tuple(server.lists(user)) for user in users[1::500]} == {tuple(whole("new"))}
    if server.name == "postgres":
        assert server.query("SELECT count(*) FROM pg_tables WHERE schemaname = 'sparkugc'") == [(2,)]


def test_a_task_that_runs_again_adds_no_row(server, export, monkeypatch):
    read = SparkEngine.read

    def thrice(reader, task, batches):
        def cut_short():
            yield from batches[:1]
            raise OSError("the executor is gone")

        batches = list(batches)
        try:
            list(reader(task, cut_short()))
        except RuntimeError:
            list(reader(task, batches))
        return reader(task, batches)

    monkeypatch.setattr(SparkEngine, "read", lambda engine, reader, rows: read(engine, partial(thrice, reader), rows))
    export(server, "v", users := numbered(8))
    assert [server.lists(user) for user in users] == [whole("v")] * 8


def test_the_sites_own_tables_views_and_grants_stay(servers, export, monkeypatch):
    postgres, users = servers[0], numbered(4)
    postgres.query("CREATE SCHEMA sparkugc; CREATE TABLE sparkugc.recommendations AS SELECT 1 AS mine")
    with pytest.raises(ExportError, match="no export wrote it"):
        export(postgres, "a", users)
    postgres.query("ALTER TABLE sparkugc.recommendations RENAME TO _mine")
    export(postgres, "a", users)
    postgres.query(
        "CREATE VIEW sparkugc.firsts AS SELECT DISTINCT item_id FROM sparkugc.recommendations WHERE rank = 1;"
        "GRANT SELECT ON sparkugc.recommendations TO pg_monitor"
    )
    with postgres.connect() as reader, reader.transaction(), monkeypatch.context() as patch:
        reader.execute("SELECT FROM sparkugc.recommendations")
        patch.setattr(to_postgres, "SWAP_ATTEMPTS", 1)
        patch.setattr(to_postgres, "SWAP_PAUSE_SECONDS", 0)
        with pytest.raises(ExportError, match="open transaction"):
            export(postgres, "b", users)
    export(postgres, "c", users)
    granted = "has_table_privilege('pg_monitor', 'sparkugc.recommendations', 'SELECT')"
    assert postgres.query(f"SELECT item_id, mine, {granted} FROM sparkugc.firsts, sparkugc._mine") == [("c1", 1, True)]
    with postgres.connect() as reader:
        reader.execute("SET enable_seqscan = off")
        plan = reader.execute("EXPLAIN SELECT * FROM sparkugc.recommendations WHERE user_id = 'u'").fetchall()
    assert "Index Cond" in str(plan)


def test_the_sites_own_keys_stay(servers, export):
    redis, users = servers[1], numbered(4)
    client = redis.connect()
    client.mset({"sparkugc:user:theirs": "1", f"sparkugc:user:{users[2]}": "2"})
    with pytest.raises(ExportError, match=f"sparkugc:user:{users[2]}"):
        export(redis, "a", users)
    assert client.mget("sparkugc:user:theirs", f"sparkugc:user:{users[2]}") == ["1", "2"]
    assert redis.lists(users[3]) == whole("a")


def everything_in(servers):
    postgres, client = servers[0], servers[1].connect()
    tables = postgres.query("SELECT tablename FROM pg_tables WHERE schemaname = 'sparkugc'")
    rows = [postgres.query(f"SELECT * FROM sparkugc.{name}") for (name,) in tables]
    keys = client.keys("sparkugc:[^e]*")
    return repr([rows, keys, client.zrange("sparkugc:exported", 0, -1), [client.lrange(key, 0, -1) for key in keys]])


def assert_exported(servers, out):
    lists = latest(out, "recommendations").groupby("user_id").item_id.agg(list).to_dict()
    for server in servers:
        assert {user: server.lists(user) for user in lists} == lists
    assert servers[0].query("SELECT count(DISTINCT user_id) FROM sparkugc.recommendations") == [(len(lists),)]
    assert len(servers[1].connect().keys("sparkugc:user:*")) == len(lists)
    assert servers[1].connect().lrange("sparkugc:fallback", 0, -1) == list(latest(out, "fallback").item_id)


@pytest.fixture
def site(spark, servers, tmp_path):
    sections = "".join(f"[export.{server.name}]\nurl = '{server.url}'\n" for server in servers)
    return named_log().write(
        tmp_path, f"[model]\nname = 'trending'\n[recommend]\ntop_n = 20\n{sections}"
    ), tmp_path / "out"


def test_a_night_publishes_though_a_server_fails_and_an_erasure_reaches_both(site, servers, tmp_path, capsys):
    conf, out = site
    assert command("run", conf, date=DAY, export__postgres__url=f"postgresql://feed@127.0.0.1:{free_port()}/site") == 1
    assert "export.postgres: connection failed" in (told := capsys.readouterr().err)
    assert servers[1].lists(GONE)
    assert command("export", conf) == 0
    assert_exported(servers, out)
    assert command("erase", conf, **erased(tmp_path)) == 0
    assert_exported(servers, out)
    assert not any(name in everything_in(servers) for name in ("a-user", "a-post"))
    assert PASSWORD not in told + capsys.readouterr().err
    assert traces(out, [PASSWORD]) == []


@pytest.mark.slow
def test_every_publication_is_exported_and_a_trial_is_not(site, servers, tmp_path, capsys):
    conf, out = site
    related = {
        "recommend__creators": 2,
        "recommend__similar_items": 2,
        "feeds__a:b__group_by": "creator_id",
        "feeds__a:b__groups": 1,
    }
    assert command("backfill", conf, "--from", "2023-12-30", "--to", DAY, **related) == 0
    assert capsys.readouterr().err.count("export to redis") == 1
    assert_exported(servers, out)
    night, feed, client = (
        current(out)["run_id"],
        latest(out, "feeds").query("feed_group != @GONE").iloc[0],
        servers[1].connect(),
    )
    assert client.lindex(f"sparkugc:feed:a%3Ab:{feed.feed_group}:user:{feed.user_id}", 0) == feed.item_id
    assert servers[0].query("SELECT count(*) FROM sparkugc.feeds") == [(len(latest(out, "feeds")),)]

    excluded = {"input__excluded_users__path": erased(tmp_path)["input__erased_users__path"]}
    assert command("refresh", conf, "--at", f"{DAY}T12:00", **excluded) == 0
    assert_exported(servers, out)
    assert servers[0].query("SELECT count(*) FROM sparkugc.feeds") == [(0,)]
    assert not client.keys("sparkugc:feed:*")
    assert command("rollback", conf, "--to", night, **excluded) == 0
    assert_exported(servers, out)
    assert "a-user" not in everything_in(servers)

    blocked = latest(out, "fallback").item_id[0]
    excluded["input__blocked_items__query"] = f"SELECT '{blocked}' AS item_id"
    few = f"SELECT * FROM parquet.`{tmp_path}/events.parquet` LIMIT 50"
    assert command("run", conf, input__interactions__query=few, **excluded) == 3
    assert blocked not in everything_in(servers)
    assert command("run", conf, output__path=tmp_path / "trial", input__interactions__sample_users=0.5) == 0
    assert_exported(servers, out)


@pytest.mark.parametrize(
    ("section", "told"),
    [
        ({"postgres": {"url": "postgresql://feed:hunter2@db/site"}}, "PGPASSWORD"),
        ({"postgres": {"url": "postgresql://feed@db/site?password=hunter2"}}, "PGPASSWORD"),
        ({"redis": {"url": "redis://:hunter2@cache:6379/0"}}, "REDIS_PASSWORD"),
        ({"redis": {"url": "redis://:12/hunter2@cache:6379/0"}}, "REDIS_PASSWORD"),
        ({"postgres": {"url": "postgresql://feed:my hunter2@db/site"}}, "PGPASSWORD"),
        ({"redis": {"url": "cache:6379"}}, "redis://"),
        ({"postgres": {"url": "postgresql://db/site", "schema": "é" * 32}}, "63 bytes"),
    ],
)
def test_a_wrong_server_is_refused_without_its_password(section, told):
    with pytest.raises(InputError, match=told) as refusal:
        parse_settings({"export": section})
    assert "hunter2" not in str(refusal.value)
