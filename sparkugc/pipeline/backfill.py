"""`backfill`: the nightly job for a range of dates, in one application."""

from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date, timedelta

from sparkugc.data.build import held_inputs
from sparkugc.data.reading.inputs import read_inputs
from sparkugc.engine.frames import Frames
from sparkugc.errors import GateError, InputError
from sparkugc.output.manifest import Manifest
from sparkugc.output.output import existing_output
from sparkugc.pipeline import night as pipeline
from sparkugc.pipeline.export import export_lists, servers
from sparkugc.progress import log


def backfill(last_night: pipeline.Night, first: date, dry_run: bool) -> None:
    """The input is read and parsed once, and each date starts warm from the one before."""
    spark, settings, last = last_night.spark, last_night.settings, last_night.day
    manifest = output.manifest().without_refreshes() if (output := existing_output(spark, settings)) else Manifest()
    inputs = read_inputs(spark, settings, {})
    if not inputs.events_have_times:
        raise InputError("backfill needs times, and the log has none. Set input.interactions.time.")
    wanted = []
    for day in (first + timedelta(days=offset) for offset in range((last - first).days + 1)):
        found = manifest.newest("recommendations", day.isoformat())
        if is_due := last_night.force or not found or found.run_date != day.isoformat():
            wanted.append(day)
        if dry_run:
            print(day, "run" if is_due else "skip: finished")
    log.info("%d date(s) to run.", len(wanted))
    if dry_run:
        return
    refusals = []
    with closing(Frames(spark, settings.broadcast_rows)) as frames, ExitStack() as at_last:
        # Once for all dates. Even if none is left, since only the export may have failed.
        at_last.callback(_export, last_night)
        inputs = held_inputs(frames, inputs, settings) if wanted else inputs
        for day in wanted:
            try:
                pipeline.run(replace(last_night, day=day, inputs=inputs, exports=False))
            except GateError as error:
                # One bad day in the past is no reason to leave the later ones undone.
                refusals.append(f"{day}: {error}")
                log.warning(refusals[-1])
    if refusals:
        raise GateError("\n".join(refusals))


def _export(night: pipeline.Night) -> None:
    if servers(night.settings) and (output := existing_output(night.spark, night.settings)):
        with output.storage.lock():
            export_lists(output, night.settings)
