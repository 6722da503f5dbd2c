"""The commands that compare and tune models. They lock the output only to publish, so nightly runs go on."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.config.secrets import HIDDEN, settings_toml
from sparkugc.errors import OutputBusyError
from sparkugc.evaluation.report import render_report, verdict
from sparkugc.evaluation.tuning import tuned_settings
from sparkugc.lake.publication import publishing
from sparkugc.lake.runs import RunRecord
from sparkugc.lake.storage import Storage
from sparkugc.pipeline import new_run, open_output, read_community
from sparkugc.progress import log

TUNED_FILE = "tuned.toml"
RETRY_SECONDS = 15


def evaluate(spark: SparkSession, settings: Settings, day: date) -> None:
    entry, record = new_run("evaluate", settings, day)
    storage = open_output(spark, settings)
    with read_community(spark, settings, day, record) as community:
        comparison = community.evaluate()
    print(
        comparison.ranking.astype({"dimensions": "string"})
        .fillna({"dimensions": ""})
        .to_string(index=False, float_format="{:.4f}".format, na_rep="")
    )
    print(f"\n{verdict(comparison)}")
    report, page = f"reports/{entry.run_id}.html", render_report(comparison, entry, record)
    with _locked_when_free(storage), publishing(storage, entry, record) as publication:
        for table, frame in comparison.tables(spark).items():
            publication.add(table, frame)
        storage.write(report, page.encode())
    print(f"Report: {storage.url(report)}")


def tune(spark: SparkSession, settings: Settings, day: date) -> None:
    storage = open_output(spark, settings)
    with read_community(spark, settings, day, RunRecord()) as community:
        found = community.tune()
    # A name is the user's text, and must not be able to end its comment.
    lines = (
        f"# {tuned.name!a}: {tuned.metric} {tuned.value:.4f} after {tuned.trials} trials, "
        f"{tuned.untuned_value:.4f} as given\n"
        for tuned in found
    )
    text = "".join(lines) + "\n" + settings_toml(tuned_settings(settings, found))
    print(text, end="")
    storage.write(TUNED_FILE, text.encode())
    log.info("Wrote %s.", storage.url(TUNED_FILE))
    if HIDDEN in text:
        log.warning("Secrets in it are replaced by %s. Give them again with --set.", HIDDEN)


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
