"""A timed site's warm night with and without audiences, impressions and feeds."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.generate import text_ids
from benchmarks.runs import run_night

AUDIENCES, RESTRICTED_SHARE = 1000, 0.2
# Each event's user is shown this many items, drawn with repeats from half as many of the day's.
IMPRESSIONS_OF_AN_EVENT = 10
DIGEST = ["feeds.digest.top_n=10", "feeds.digest.max_age_days=7"]
SECOND_FEEDS = {
    "a feed of some categories": ["feeds.some.top_n=10", "feeds.some.where=crc32(category) % 2 = 0"],
    "a feed for each of 5 categories": [
        "feeds.forums.top_n=10",
        "feeds.forums.group_by=category",
        "feeds.forums.groups=5",
    ],
}


def write(data, folder, rng):
    """Users are members of the audiences of all that they have consumed or created."""
    items, sizes = (
        pq.read_table(data / "described.parquet").drop_columns(["tags", "embedding"]),
        1 / np.arange(10, AUDIENCES + 10),
    )
    audience = text_ids("a", rng.choice(AUDIENCES, len(items), p=sizes / sizes.sum()))
    items = items.append_column("audience", pc.if_else(rng.random(len(items)) < RESTRICTED_SHARE, audience, None))
    private, members = items.filter(pc.field("audience").is_valid()), []
    for day in sorted((data / "train.parquet").iterdir()):
        events = pq.read_table(day / "events.parquet", partitioning=None)
        members.append(
            events.join(private.select(["item_id", "audience"]), "item_id", join_type="inner").select(
                ["user_id", "audience"]
            )
        )
        rows, seen = (
            np.repeat(np.arange(len(events)), IMPRESSIONS_OF_AN_EVENT),
            rng.integers(len(events), size=(len(events), 5)),
        )
        shown = events["item_id"].take(seen[rows, rng.integers(5, size=len(rows))])
        (folder / "impressions" / day.name).mkdir(parents=True)
        pq.write_table(
            events.drop_columns("item_id").take(rows).append_column("item_id", shown),
            folder / "impressions" / day.name / "0.parquet",
        )
    members.append(private.select(["creator_id", "audience"]).rename_columns(["user_id", "audience"]))
    pq.write_table(pa.concat_tables(members).group_by(["user_id", "audience"]).aggregate([]), folder / "memberships")
    pq.write_table(items, folder / "items", row_group_size=2**16)


def main(site, options):
    cold, warm = site.nights()
    if not ((folder := site.work / "rules") / "items").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write(warm.data, folder, np.random.default_rng(options.seed))
    sources = [f"input.{name}.path={folder / name}" for name in ("items", "memberships", "impressions")]
    ruled, output, events = (
        [*sources, "input.items.audience=audience", *DIGEST],
        site.output("blend"),
        site.work / "events",
    )
    shutil.rmtree(output, ignore_errors=True)
    run_night(cold, "blend", "a cold night", events)
    # Running the date again starts from the same cold night.
    plain, _ = run_night(warm, "blend", "a warm night", events)
    for name, feed in SECOND_FEEDS.items():
        night = replace(warm, overrides=[*warm.overrides, *ruled, *feed])
        seconds, _ = run_night(night, "blend", f"a warm night with rules, a digest and {name}", events)
        print(f"It takes {seconds / plain:.2f} times as long.")
