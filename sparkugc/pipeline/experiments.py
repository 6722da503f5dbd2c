"""The commands that compare and tune models. They lock the output only to publish, so nightly runs go on."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sparkugc.config.secrets import HIDDEN, settings_toml
from sparkugc.errors import OutputBusyError
from sparkugc.evaluation.report import render_report
from sparkugc.evaluation.tuning import tuned_settings
from sparkugc.evaluation.verdict import counted, verdict
from sparkugc.output.layout import report_file
from sparkugc.output.output import check_writable, existing_output, open_output
from sparkugc.output.publication import publishing
from sparkugc.output.runs import RunRecord, new_run
from sparkugc.output.storage import Storage
from sparkugc.pipeline.night import Night, read_community
from sparkugc.progress import log

TUNED_FILE = "tuned.toml"
RETRY_SECONDS = 15


def evaluate(night: Night) -> None:
    entry, record = new_run("evaluate", night.settings, night.day)
    check_writable(night.spark, night.settings)
    if found := existing_output(night.spark, night.settings):
        found.refuse_trial(night.settings, entry)
    with read_community(night, record) as community:
        comparison = community.evaluate()
    print(
        comparison.ranking.astype({"dimensions": "string"})
        .fillna({"dimensions": ""})
        .to_string(index=False, float_format="{:.4f}".format, na_rep="")
    )
    print(f"\n{verdict(comparison)}")
    output = open_output(night.spark, night.settings)
    storage = output.storage
    report, page = report_file(entry.run_id), render_report(comparison, entry, record)
    with _locked_when_free(storage), publishing(output, entry, record) as publication:
        for table, frame in comparison.tables(night.spark).items():
            publication.add(table, frame)
        storage.write(report, page.encode())
    print(f"Report: {storage.url(report)}")


def tune(night: Night) -> None:
    check_writable(night.spark, night.settings)
    with read_community(night, RunRecord()) as community:
        found = community.tune()
    # A name is the user's text, and must not be able to end its comment.
    lines = (
        f"# {tuned.name!a}: {tuned.metric} {tuned.value:.4f} after {tuned.trials} trials, "
        f"{tuned.untuned_value:.4f} as given, on {counted(tuned.test_users, tuned.test_pairs)}\n"
        for tuned in found
    )
    text = "".join(lines) + "\n" + settings_toml(tuned_settings(night.settings, found))
    print(text, end="")
    storage = open_output(night.spark, night.settings).storage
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
