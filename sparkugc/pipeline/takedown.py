"""Taking what has become forbidden out of tables that are written already. Nothing here adds a row."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import date
from functools import reduce
from itertools import groupby

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import Dataset
from sparkugc.data.reading.inputs import Inputs
from sparkugc.data.reading.rule_sources import BANS, EXCLUSIONS
from sparkugc.data.reading.sources import files_of
from sparkugc.engine.frames import Frames
from sparkugc.errors import GateError, InputError
from sparkugc.output.layout import ITEM_FACTS, LIST_TABLES, TITLES
from sparkugc.output.manifest import MODEL, Entry
from sparkugc.output.output import Output
from sparkugc.output.publication import Publication, publishing
from sparkugc.output.retention import UNGRADED_REFRESHES_KEPT, remove_old_refreshes
from sparkugc.output.runs import RunRecord, new_run, read_record
from sparkugc.pipeline import gates
from sparkugc.pipeline.bans import Bans, current_bans, digests
from sparkugc.pipeline.stored_lists import eligible_rows
from sparkugc.progress import log


def without_banned(frame: DataFrame, table: str, bans: Bans) -> DataFrame:
    return eligible_rows(frame, table, bans) if table in LIST_TABLES else bans.without_excluded(frame)


def carry_over(publication: Publication, run: Entry, bans: Bans, *names: str) -> None:
    """What an earlier run has stored of its items, to one that publishes its lists again."""
    for name in names:
        if publication.storage.children(run.folder(name)):
            publication.store(name, bans.without_excluded(publication.storage.read_table(run.folder(name))))


def apply_new_bans(publication: Publication, settings: Settings, read: Inputs, dataset: Dataset, cut: int) -> bool:
    """Take out of a run's lists what has been banned since it `read` its input. Gives whether there was any."""
    storage = publication.storage
    sources = {name: source for name in BANS if (source := getattr(settings.input, name))}
    listed = {name: files_of(storage.spark, source, f"input.{name}") for name, source in sources.items()}
    if all(files and files.stamps == read.files.get(name) for name, files in listed.items()):
        return False
    lists = {
        name: storage.read_table(publication.run.folder(name)) for name in publication.tables if name in LIST_TABLES
    }
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        bans = current_bans(frames, settings, lists.values())
        if digests(bans, cut).items() <= dataset.ban_digests.items():
            return False
        changed = _changed(frames, lists, bans)
        for table, rows in changed.items():
            log.info("Taking out of %s what has been banned since the run began.", table)
            publication.rewrite(table, rows)
    return bool(changed)


@contextmanager
def taking_down_if_refused(output: Output, settings: Settings) -> Iterator[None]:
    """A gate keeps the last good lists in service, but not what they may no longer hold. The caller holds the lock."""
    try:
        yield
    except GateError as refusal:
        try:
            take_down(output, settings)
        except InputError as error:
            raise GateError(f"{refusal}\nToday's rules could not be applied to the served lists: {error}") from None
        raise


def remove_excluded(output: Output, settings: Settings, just_published: Entry, force: bool) -> None:
    """Earlier runs' tables that are still the latest may hold a user who has been excluded since.

    Each such run's tables are published again without them, under their own date. The caller holds the lock.
    """
    if not (settings.input.excluded_users or settings.input.erased_users):
        return
    storage, latest = output.storage, output.manifest().latest()
    earlier = {
        table: storage.read_table(run.folder(table))
        for table, run in sorted(latest.items(), key=lambda entry: entry[1].run_id)
        if table != MODEL and run != just_published and run.command != "evaluate"
    }
    if not earlier:
        return
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        bans = current_bans(frames, settings, earlier.values()).exclusions()
        for run, names in groupby(earlier, latest.__getitem__):
            tables = {name: earlier[name] for name in names}
            if any(map(bans.holds_excluded, tables.values())):
                _publish_without_excluded(output, settings, run, tables, bans, force)


def _publish_without_excluded(
    output: Output, settings: Settings, run: Entry, tables: Mapping[str, DataFrame], bans: Bans, force: bool
) -> None:
    with _publishing_again(output, settings, run, bans) as (publication, record):
        record.counts |= bans.rules.counts(EXCLUSIONS)
        for name, frame in tables.items():
            publication.add(name, without_banned(frame, name, bans))
        if "recommendations" in tables:
            # A broken export of bans could empty the lists.
            original = read_record(output.table_writer, run)
            gates.enforce(gates.check_written_lists(publication, record, original, settings.gates), force)


def take_down(output: Output, settings: Settings) -> None:
    """Out of the served lists. The caller holds the lock."""
    storage, latest = output.storage, output.manifest().latest()
    if not (served := latest.get("recommendations")) or not any(getattr(settings.input, name) for name in BANS):
        return
    lists = {name: storage.read_table(run.folder(name)) for name, run in latest.items() if name in LIST_TABLES}
    with closing(Frames(storage.spark, settings.broadcast_rows)) as frames:
        bans = current_bans(frames, settings, lists.values())
        if _distrusts_items(output, settings, bans):
            folders = {run.folder(ITEM_FACTS) for run in (served, latest.get(MODEL)) if run}
            stored = (storage.read_table(folder) for folder in sorted(folders) if storage.exists(folder))
            bans = current_bans(frames, settings, lists.values(), reduce(DataFrame.union, stored, bans.items.limit(0)))
        if changed := _changed(frames, lists, bans):
            log.warning("Taking what is forbidden by now out of the served %s.", ", ".join(changed))
            # No gate applies, and the next run is still held against the lists as they were.
            with _publishing_again(output, settings, served, bans) as (publication, _):
                for name, rows in (lists | changed).items():
                    publication.add(name, rows)
            remove_old_refreshes(output, UNGRADED_REFRESHES_KEPT)


def _distrusts_items(output: Output, settings: Settings, bans: Bans) -> bool:
    """Whether the gates would refuse the items table in a refresh."""
    manifests = (manifest := output.manifest()).without_refreshes(), manifest
    night, served = (read_record(output.table_writer, each.latest().get("recommendations")) for each in manifests)
    last = gates.as_accepted(night, served, settings.gates)
    return any(gates.check_sources(bans.item_counts(), last, served, settings.gates))


def _changed(frames: Frames, lists: Mapping[str, DataFrame], bans: Bans) -> dict[str, DataFrame]:
    def sizes(rows: DataFrame) -> tuple[int, ...]:
        reasons = F.count("because_item_id") if "because_item_id" in rows.columns else F.lit(0)
        return tuple(rows.agg(F.count("*"), reasons).collect()[0])

    eligible = {table: frames.keep(eligible_rows(rows, table, bans)) for table, rows in lists.items()}
    return {table: rows for table, rows in eligible.items() if sizes(rows) != sizes(lists[table])}


@contextmanager
def _publishing_again(
    output: Output, settings: Settings, run: Entry, bans: Bans
) -> Iterator[tuple[Publication, RunRecord]]:
    """For tables that take the place of this run's, under its date."""
    entry, record = new_run("exclude", settings, date.fromisoformat(run.run_date))
    record.inherit(read_record(output.table_writer, run), {})
    with publishing(output, entry, record) as publication:
        carry_over(publication, run, bans, ITEM_FACTS, TITLES)
        yield publication, record
