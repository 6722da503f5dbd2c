"""Export to Postgres. Tasks copy each table into a new one, and one transaction then swaps them all in.

What the site reads is a partitioned table, and the new one becomes its only partition. So the site's grants, views
and indexes outlast every export.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any
from uuid import uuid4

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from pyarrow import csv
from pyspark.sql.types import StructType

from sparkugc.config.schema import Postgres
from sparkugc.engine.blocks import Block, report
from sparkugc.engine.engine import Blocks
from sparkugc.engine.spark import SparkEngine, StoredTable
from sparkugc.engine.tasks import Batches
from sparkugc.errors import ExportError
from sparkugc.output.export.tasks import PATIENCE_SECONDS, in_one_line, password_for
from sparkugc.output.layout import LIST_TABLES

# The comment of every table that an export has made.
MARK = "Written by sparkugc."
TYPES = {"string": "text", "float": "real", "tinyint": "smallint"}
CONNECTION = {"connect_timeout": 10, "keepalives_idle": 30, "tcp_user_timeout": 1000 * PATIENCE_SECONDS}
# New readers queue behind a swap that waits for a long query. So it gives way, before Postgres would see a deadlock.
LOCK_TIMEOUT, SWAP_ATTEMPTS, SWAP_PAUSE_SECONDS = "300ms", 60, 2

type Connection = psycopg.Connection[Any]
type Connect = Callable[[], Connection]


def check(chosen: Postgres) -> None:
    with _connect(chosen.url, password_for(chosen)) as database:
        database.execute("SELECT 1")


def export(engine: SparkEngine, chosen: Postgres, tables: Mapping[str, StoredTable]) -> None:
    connect, schema, token = partial(_connect, chosen.url, password_for(chosen)), chosen.schema_name, uuid4().hex[:12]
    staged, finished = {table: f"_{table}_{token}" for table in tables}, f"_tasks_{token}"
    try:
        with connect() as database, database.transaction():
            _prepare(database, schema, list(tables))
            _create(database, schema, finished, sql.SQL("(name text, task int, PRIMARY KEY (name, task))"))
            for table, rows in tables.items():
                _create(database, schema, staged[table], _columns(rows.schema))
        copies = (
            engine.read(partial(_copy, connect, schema, staged[table], finished), tables[table]) for table in tables
        )
        tasks = len(engine.keep("postgres", sum(copies, Blocks())).reports)
        with connect() as database:
            # Under synchronous_commit = off, a server that restarts forgets tasks that it had confirmed.
            if database.execute(t"SELECT count(*) FROM {schema:i}.{finished:i}").fetchall() != [(tasks,)]:
                raise ExportError("The server has lost some of the rows that it was sent.")
            for table, name in staged.items():
                database.execute(t"CREATE INDEX ON {schema:i}.{name:i} ({_lookup_columns(table):q})")
                database.execute(t"ANALYZE {schema:i}.{name:i}")
            _swap_when_free(database, schema, staged, {table: rows.schema for table, rows in tables.items()})
    finally:
        # If the server is gone, the next export does this.
        with suppress(psycopg.Error), connect() as database:
            _drop_unused(database, schema)


def _connect(url: str, password: str | None) -> Connection:
    options: dict[str, Any] = CONNECTION | conninfo_to_dict(url) | {"password": password, "client_encoding": "utf8"}
    return psycopg.connect(autocommit=True, **options)


def _prepare(database: Connection, schema: str, tables: list[str]) -> None:
    # IF NOT EXISTS would still ask for the right to create one.
    if not database.execute(t"SELECT FROM pg_namespace WHERE nspname = {schema}").fetchall():
        database.execute(t"CREATE SCHEMA {schema:i}")
    for name, is_own, _ in _relations(database, schema):
        if name in tables and not is_own:
            raise ExportError(f"{schema}.{name} exists, and no export wrote it. Choose another export.postgres.schema.")
    _drop_unused(database, schema)


def _relations(database: Connection, schema: str) -> list[tuple[str, bool, bool]]:
    """Each one's name, whether an export made it, and whether it is a partition."""
    return database.execute(
        t"""SELECT relname, obj_description(pg_class.oid, 'pg_class') IS NOT DISTINCT FROM {MARK}, relispartition
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = {schema} ORDER BY relname"""
    ).fetchall()


def _drop_unused(database: Connection, schema: str) -> None:
    for name, is_own, is_partition in _relations(database, schema):
        if is_own and not is_partition and name.startswith("_"):
            database.execute(t"DROP TABLE {schema:i}.{name:i}")


def _create(database: Connection, schema: str, name: str, definition: sql.Composable) -> None:
    database.execute(t"CREATE TABLE {schema:i}.{name:i} {definition:q}")
    database.execute(t"COMMENT ON TABLE {schema:i}.{name:i} IS {MARK:l}")


def _columns(schema: StructType) -> sql.Composable:
    kinds = (TYPES.get(kind := field.dataType.simpleString(), kind) for field in schema)
    columns = (sql.Identifier(field.name) + sql.SQL(f" {kind}") for field, kind in zip(schema, kinds, strict=True))
    return sql.SQL("({})").format(sql.SQL(", ").join(columns))


def _lookup_columns(table: str) -> sql.Composable:
    return sql.SQL(", ").join(map(sql.Identifier, [*sorted(LIST_TABLES[table], key="user_id".__ne__), "rank"]))


def _copy(connect: Connect, schema: str, name: str, finished: str, task: int, batches: Batches) -> Iterator[Block]:
    """A task's rows and its entry in the table of finished tasks commit together, so a second attempt adds nothing."""
    with in_one_line(), connect() as database, database.transaction():
        entry = database.execute(t"INSERT INTO {schema:i}.{finished:i} VALUES ({name}, {task}) ON CONFLICT DO NOTHING")
        if entry.rowcount:
            with entry.copy(sql.SQL("COPY {} FROM STDIN (FORMAT csv)").format(sql.Identifier(schema, name))) as copy:
                for rows in batches:
                    csv.write_csv(rows, text := BytesIO(), csv.WriteOptions(include_header=False))
                    copy.write(text.getbuffer())
    yield report(name, task)


def _swap_when_free(
    database: Connection, schema: str, staged: Mapping[str, str], columns: Mapping[str, StructType]
) -> None:
    for _ in range(SWAP_ATTEMPTS):
        with suppress(psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected), database.transaction():
            database.execute(t"SET LOCAL lock_timeout = {LOCK_TIMEOUT:l}")
            _swap(database, schema, staged, columns)
            return
        time.sleep(SWAP_PAUSE_SECONDS)
    raise ExportError(f"A query or an open transaction has held the tables in {schema} for minutes. End it.")


def _swap(database: Connection, schema: str, staged: Mapping[str, str], columns: Mapping[str, StructType]) -> None:
    """A table that is no longer published is left empty."""

    def described(name: str) -> list[Any]:
        return database.execute(
            t"""SELECT column_name, udt_name, numeric_precision FROM information_schema.columns
            WHERE table_schema = {schema} AND table_name = {name} ORDER BY column_name"""
        ).fetchall()

    for name, is_own, is_partition in _relations(database, schema):
        if is_own and is_partition:
            database.execute(t"DROP TABLE {schema:i}.{name:i}")
    for table, name in staged.items():
        if (found := described(table)) != described(name):
            if found:
                database.execute(t"DROP TABLE {schema:i}.{table:i}")
            _create(database, schema, table, _columns(columns[table]) + sql.SQL(" PARTITION BY LIST (rank)"))
            database.execute(t"CREATE INDEX ON {schema:i}.{table:i} ({_lookup_columns(table):q})")
        database.execute(t"ALTER TABLE {schema:i}.{table:i} ATTACH PARTITION {schema:i}.{name:i} DEFAULT")
