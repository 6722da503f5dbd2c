"""A small generated community, some nights and a refresh on it, some queries, and the report."""

import logging
import shlex
import sys
from argparse import Namespace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w

from sparkugc.cli.outages import outages_explained
from sparkugc.cli.session import FOR_TRAINING, start_session
from sparkugc.config.loading import load_settings
from sparkugc.config.schema import Settings
from sparkugc.data.reading.listing import escape_pattern
from sparkugc.errors import InputError
from sparkugc.output.output import open_output
from sparkugc.output.query import print_query
from sparkugc.pipeline.backfill import backfill
from sparkugc.pipeline.night import Night
from sparkugc.pipeline.refresh import Refresh, refresh
from sparkugc.pipeline.report import report
from sparkugc.progress import stage_log

USERS, ITEMS, EVENTS, DAYS = 400, 1600, 16_000, 60
# Each night grades the lists of the one before.
NIGHTS = 4
# What each topic's posts are about, and the forms of their titles.
SUBJECTS = {
    "baking": ("sourdough bread", "a rye bread starter", "bread in a cold oven", "puff pastry", "shortcrust pastry"),
    "birds": ("a garden bird feeder", "bird song at dawn", "owl nest boxes", "a heron's nest", "binoculars for birds"),
    "chess": ("rook endgames", "pawn endgames", "the Sicilian opening", "blitz chess openings", "chess puzzles"),
    "climbing": ("climbing shoes", "finger training", "a climbing rope", "crack climbing", "rope knots"),
    "gardens": ("tomato seedlings", "pruning roses", "pruning apple trees", "compost for tomatoes", "a compost heap"),
    "jazz": ("jazz piano voicings", "walking bass lines", "bebop scales", "jazz standards", "a bebop sax solo"),
    "pottery": ("centring clay", "a celadon glaze", "a raku kiln", "glaze that crawls", "drying clay mugs"),
    "trains": ("night trains", "a rail pass", "narrow gauge trains", "steam engines", "alpine rail routes"),
}
TOPICS = tuple(SUBJECTS)
# For the manual's example of a private forum.
CLUB, CLUB_TOPIC = "jazz-club", TOPICS.index("jazz")
FORMS = (
    "Any advice on {}?",
    "My first try at {}",
    "A year of {}",
    "What I got wrong about {}",
    "In praise of {}",
    "Notes on {}",
)
HEADING = "# Written by `sparkugc demo`.\n"
LIST_OF = """SELECT rank, item_id, title, source
FROM latest_recommendations JOIN items USING (item_id)
WHERE user_id = '{}' ORDER BY rank LIMIT 5"""
QUERIES = {
    "The list of a user who reads about chess:": LIST_OF.format("chess-fan-2"),
    "And that of one who reads about baking:": LIST_OF.format("baking-fan-8"),
    "The nights, and the refresh that has brought in the posts since:": (
        "SELECT command, status, events_before, users, items, events FROM runs ORDER BY started_at"
    ),
}


def main(options: Namespace) -> None:
    folder = Path(options.folder).absolute()
    conf = folder / "demo.toml"
    is_ours = conf.is_file() and conf.read_bytes().startswith(HEADING.encode())
    if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Give the demo a new one.")
    places = {"interactions": "interactions.parquet", "items": "items.parquet", "output": "output"}
    sections = {name: {"path": str(folder / file)} for name, file in places.items()}
    given = {"input": {"interactions": sections["interactions"], "items": sections["items"] | {"text": "title"}}}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        conf.write_text(f"{HEADING}\n{tomli_w.dumps(given | {'output': sections['output']})}", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give the demo another folder.") from None
    settings = load_settings(conf)
    with outages_explained(settings):
        _run(folder, settings)
    print(f'\nAsk your own: sparkugc sql {shlex.quote(str(conf))} "SELECT * FROM latest_fallback LIMIT 5"')


def _run(folder: Path, settings: Settings) -> None:
    now = datetime.now(UTC)
    for name, table in generate_community(now).items():
        pq.write_table(table, folder / f"{name}.parquet")
    spark = start_session(settings, FOR_TRAINING)
    # Five runs' stages would bury the lists.
    stage_log.setLevel(logging.WARNING)
    # So that the refresh has some hours to catch up on, even just after midnight.
    last = (now - timedelta(hours=6)).date()
    backfill(Night(spark, settings, last, force=True), last - timedelta(days=NIGHTS - 1), dry_run=False)
    refresh(Refresh(spark, settings, now, force=True))
    output = open_output(spark, settings)
    spark.read.parquet(escape_pattern(str(folder / "items.parquet"))).createOrReplaceTempView("items")
    for title, query in QUERIES.items():
        print(f"\n{title}\n\n{query}\n")
        print_query(output, query, "table", sys.stdout)
    print(f"\nHow well the lists did: {report(settings, spark=spark)}")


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

    end = np.datetime64(now.replace(tzinfo=None), "s")
    age = rng.integers(1, DAYS * 86400, size=ITEMS)
    user_ids = np.array([f"{TOPICS[liked]}-fan-{number}" for number, liked in enumerate(reads)])
    item_ids = np.array([f"{TOPICS[about]}-post-{number}" for number, about in enumerate(topic)])
    times = end - np.ceil(age[item] * rng.random(EVENTS) ** 0.25).astype(np.int64)
    titles = [rng.choice(FORMS).format(rng.choice(SUBJECTS[TOPICS[about]])) for about in topic]
    members = user_ids[reads == CLUB_TOPIC]
    return {
        "interactions": pa.table({"user_id": user_ids[user], "item_id": item_ids[item], "timestamp": times}),
        "items": pa.table(
            {"item_id": item_ids, "creator_id": user_ids[creator], "created_at": end - age, "title": titles}
            | {"forum": np.array(TOPICS)[topic], "visible_to": pa.array([CLUB] * ITEMS, mask=topic != CLUB_TOPIC)}
        ),
        "memberships": pa.table({"user_id": members, "audience": [CLUB] * len(members)}),
    }
