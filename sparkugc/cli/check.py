"""`check`: would tonight's run work, and what would it cost? It leaves nothing behind."""

from argparse import Namespace

from sparkugc.cli.start import start_night
from sparkugc.config.schema import Settings
from sparkugc.engine.session import task_slots
from sparkugc.output.output import check_writable, existing_output
from sparkugc.output.runs import RunRecord, read_record
from sparkugc.pipeline.cost import estimate_seconds, scaled_seconds
from sparkugc.pipeline.executors import check_device, executors_environment
from sparkugc.pipeline.export import check_servers
from sparkugc.pipeline.night import read_community
from sparkugc.progress import activity


def main(options: Namespace, settings: Settings) -> None:
    night = start_night(options, settings)
    spark = night.spark
    check_writable(spark, settings)
    check_servers(settings)
    print("Executors:", ", ".join(f"{name} {found}" for name, found in executors_environment(spark).items()))
    check_device(spark, settings)
    output = existing_output(spark, settings)
    last = (
        read_record(output.table_writer, output.manifest().without_refreshes().newest("recommendations", "9999"))
        if output
        else {}
    )
    with read_community(night, RunRecord()) as community:
        dataset, slots = community.dataset, task_slots(spark)
        print("Input:", ", ".join(f"{count:,} {name}" for name, count in dataset.counts.items()))
        print("Left out:", ", ".join(f"{count:,} {name}" for name, count in dataset.dropped.items()) or "nothing")
        if last.get("command") == "run" and last["model"] == settings.model.name:
            print(f"Going by run {last['run_id']}, a run takes about:")
            estimated = scaled_seconds(dataset.log, last)
        else:
            print(f"A cold run on {slots} task slots takes about:")
            estimated = estimate_seconds(dataset.log, settings, slots)
        for stage, seconds in (estimated | {"read": community.progress.seconds["read"]}).items():
            print(f"  {activity(stage):<44}{seconds:>8,.0f} s")
