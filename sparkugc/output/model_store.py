"""A fitted model in the lake: model.json, and Parquet tables by id."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

from sparkugc.engine.spark import Table
from sparkugc.output.manifest import MODEL, Entry, require_known_format
from sparkugc.output.publication import Publication
from sparkugc.output.storage import Storage

FORMAT_VERSION = 3
FILE = f"{MODEL}/model.json"


@dataclass(frozen=True)
class StoredModel:
    name: str
    tables: Mapping[str, DataFrame]
    figures: dict[str, Any]


def store_model(
    publication: Publication,
    name: str,
    tables: Mapping[str, DataFrame | Table],
    figures: Mapping[str, Any],
    published: Collection[str] = (),
) -> None:
    """A table that the run has published is referred to, not written again, and if named here needs no rows."""
    storage, run = publication.storage, publication.run
    places = {table: table for table in published}
    for table, frame in tables.items():
        places[table] = table if table in publication.tables else f"{MODEL}/{table}"
        if places[table] != table:
            storage.write_table(frame, run.folder(places[table]))
    described = {"format_version": FORMAT_VERSION, "name": name, "tables": places, "figures": figures}
    storage.write(run.folder(FILE), json.dumps(described, indent=1).encode())
    publication.tables.append(MODEL)


def load_model(storage: Storage, run: Entry) -> StoredModel:
    described = json.loads(storage.read(run.folder(FILE)))
    require_known_format(described, storage.url(run.folder(FILE)), FORMAT_VERSION)
    tables = {
        table: storage.read_table(run.folder(place)).drop("run_id") for table, place in described["tables"].items()
    }
    return StoredModel(described["name"], tables, described["figures"])
