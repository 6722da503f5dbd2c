"""`evaluate`: compare models. It locks the output only to publish, so nightly runs go on."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sparkugc.cli.start import start_night
from sparkugc.config.schema import Settings
from sparkugc.errors import OutputBusyError
from sparkugc.evaluation.report import render_report
from sparkugc.evaluation.verdict import verdict
from sparkugc.output.layout import report_file
from sparkugc.output.output import check_writable, existing_output, open_output
from sparkugc.output.publication import publishing
from sparkugc.output.runs import new_run
from sparkugc.output.storage import Storage
from sparkugc.pipeline.night import read_community
from sparkugc.progress import log

RETRY_SECONDS = 15


def main(options: Namespace, settings: Settings) -> None:
    night = start_night(options, settings)
    entry, record = new_run("evaluate", settings, night.day)
    check_writable(night.spark, settings)
    if found := existing_output(night.spark, settings):
        found.refuse_trial(settings, entry)
    with read_community(night, record) as community:
        comparison = community.evaluate()
    print(
        comparison.ranking.astype({"dimensions": "string"})
        .fillna({"dimensions": ""})
        .to_string(index=False, float_format="{:.4f}".format, na_rep="")
    )
    print(f"\n{verdict(comparison)}")
    output = open_output(night.spark, settings)
    storage = output.storage
    report, page = report_file(entry.run_id), render_report(comparison, entry, record)
    with _locked_when_free(storage), publishing(output, entry, record) as publication:
        for table, frame in comparison.tables(night.spark).items():
            publication.add(table, frame)
        storage.write(report, page.encode())
    print(f"Report: {storage.url(report)}")


@contextmanager
def _locked_when_free(storage: Storage) -> Iterator[None]:
    """Being refused now would throw away hours of work."""
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(storage.lock())
                break
            except OutputBusyError:
                log.info("Waiting for another run to finish with %s.", storage.root)
                time.sleep(RETRY_SECONDS)
        yield
