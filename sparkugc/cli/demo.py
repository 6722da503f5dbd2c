"""A small generated community, one run on it, and some queries."""

import json
import shlex
import sys
from argparse import Namespace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkugc.config.loading import load_settings
from sparkugc.config.schema import Settings
from sparkugc.engine.session import start_spark
from sparkugc.errors import InputError
from sparkugc.output.output import open_output
from sparkugc.output.query import print_query
from sparkugc.pipeline import night as pipeline

TOPICS = ("baking", "birds", "chess", "climbing", "gardens", "jazz", "pottery", "trains")
USERS, ITEMS, EVENTS, DAYS = 400, 1600, 16_000, 60
HEADING = "# Written by `sparkugc demo`.\n"
QUERIES = {
    "The list of a user who likes chess:": (
        "SELECT rank, item_id, creator_id, round(score, 2) AS score, source\n"
        "FROM latest_recommendations WHERE user_id = 'chess-fan-2' ORDER BY rank LIMIT 5"
    ),
    "Creators whose audience shares their own taste:": (
        "SELECT user_id, audience, overlap, round(h2, 2) AS h2\n"
        "FROM latest_role_similarity WHERE audience >= 20 ORDER BY h2 DESC, user_id LIMIT 3"
    ),
    "What the run did:": "SELECT run_date, status, model, users, items, events FROM latest_runs",
}


def main(options: Namespace, settings: Settings) -> None:
    folder = Path(options.folder).absolute()
    conf = folder / "demo.toml"
    is_ours = conf.is_file() and conf.read_bytes().startswith(HEADING.encode())
    if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Give the demo a new one.")
    now = datetime.now(UTC)
    places = {"input.interactions": "interactions.parquet", "input.items": "items.parquet", "output": "output"}
    sections = (
        f"[{name}]\npath = {json.dumps(str(folder / file), ensure_ascii=False)}\n" for name, file in places.items()
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        conf.write_text("\n".join([HEADING, *sections]), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give the demo another folder.") from None
    for name, table in generate_community(now).items():
        pq.write_table(table, folder / f"{name}.parquet")

    settings = load_settings(conf)
    spark = start_spark(settings.spark)
    pipeline.run(pipeline.Night(spark, settings, now.date(), force=True))
    output = open_output(spark, settings)
    for title, query in QUERIES.items():
        print(f"\n{title}\n\n{query}\n")
        print_query(output, query, "table", sys.stdout)
    print(f'\nAsk your own: sparkugc sql {shlex.quote(str(conf))} "SELECT * FROM latest_fallback LIMIT 5"')


def generate_community(now: datetime) -> dict[str, pa.Table]:
    """Each user mostly reads one topic, and most write about the same one."""
    rng = np.random.default_rng(0)
    reads = np.arange(USERS) % len(TOPICS)
    writes = np.where(rng.random(USERS) < 0.7, reads, rng.integers(len(TOPICS), size=USERS))
    creator = rng.integers(USERS // 2, size=ITEMS)
    topic = writes[creator]
    appeal = rng.lognormal(sigma=0.8, size=ITEMS)
    user = rng.integers(USERS, size=EVENTS)
    item = np.empty(EVENTS, np.int64)
    for liked in range(len(TOPICS)):
        chances = appeal * np.where(topic == liked, 40, 1)
        item[reads[user] == liked] = rng.choice(ITEMS, np.sum(reads[user] == liked), p=chances / chances.sum())

    midnight = np.datetime64(now.date(), "s")
    age = rng.integers(1, DAYS * 86400, size=ITEMS)
    user_ids = np.array([f"{TOPICS[liked]}-fan-{number}" for number, liked in enumerate(reads)])
    item_ids = np.array([f"{TOPICS[about]}-post-{number}" for number, about in enumerate(topic)])
    times = midnight - np.ceil(age[item] * rng.random(EVENTS) ** 0.25).astype(np.int64)
    return {
        "interactions": pa.table({"user_id": user_ids[user], "item_id": item_ids[item], "timestamp": times}),
        "items": pa.table({"item_id": item_ids, "creator_id": user_ids[creator], "created_at": midnight - age}),
    }
