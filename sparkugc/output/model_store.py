"""A fitted model in the lake: model.json, and Parquet tables by id."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import pyarrow as pa

from sparkugc.engine.spark import Rows
from sparkugc.output.manifest import MODEL, Entry, require_known_format
from sparkugc.output.publication import Publication
from sparkugc.output.storage import Storage

FORMAT_VERSION = 4
FILE = f"{MODEL}/model.json"


@dataclass(frozen=True)
class StoredModel:
    name: str
    tables: Mapping[str, Rows]
    figures: dict[str, Any]
    # What describes its condensed log, where it has one.
    log: dict[str, Any] = field(default_factory=dict)


def store_model(publication: Publication, model: StoredModel, published: Collection[str] = ()) -> None:
    """A table that the run has published is referred to, not written again, and if named here needs no rows."""
    storage, run = publication.storage, publication.run
    places = {table: table for table in published}
    for table, rows in model.tables.items():
        places[table] = table if table in publication.tables else f"{MODEL}/{table}"
        if places[table] != table:
            storage.write_table(rows, run.folder(places[table]))
    described = {"format_version": FORMAT_VERSION, "name": model.name, "tables": places, "figures": model.figures}
    storage.write(run.folder(FILE), json.dumps(described | {"log": model.log}, indent=1).encode())
    publication.tables.append(MODEL)


def add_rows(storage: Storage, run: Entry, table: str, rows: pa.RecordBatch) -> None:
    """To a table of a stored model, which need not have it yet. The same rows are not added twice."""
    described = json.loads(storage.read(run.folder(FILE)))
    place, digest = described["tables"].setdefault(table, f"{MODEL}/{table}"), sha256(rows.serialize())
    storage.write_rows(run.folder(f"{place}/{digest.hexdigest()[:16]}.parquet"), pa.table(rows))
    storage.write(run.folder(FILE), json.dumps(described, indent=1).encode())


def load_model(storage: Storage, run: Entry) -> StoredModel:
    described = json.loads(storage.read(run.folder(FILE)))
    require_known_format(described, storage.url(run.folder(FILE)), FORMAT_VERSION)
    tables = {table: storage.stored_table(run.folder(place)) for table, place in described["tables"].items()}
    return StoredModel(described["name"], tables, described["figures"], described.get("log", {}))
