"""`tune`: search for better settings. It never locks the output, so nightly runs go on."""

from argparse import Namespace

from sparkugc.cli.start import start_night
from sparkugc.config.schema import Settings
from sparkugc.config.secrets import HIDDEN, settings_toml
from sparkugc.evaluation.tuning import tuned_settings
from sparkugc.evaluation.verdict import counted
from sparkugc.output.output import check_writable, open_output
from sparkugc.output.runs import RunRecord
from sparkugc.pipeline.night import read_community
from sparkugc.progress import log

TUNED_FILE = "tuned.toml"


def main(options: Namespace, settings: Settings) -> None:
    night = start_night(options, settings)
    check_writable(night.spark, settings)
    with read_community(night, RunRecord()) as community:
        found = community.tune()
    # A name is the user's text, and must not be able to end its comment.
    lines = (
        f"# {tuned.name!a}: {tuned.metric} {tuned.value:.4f} after {tuned.trials} trials, "
        f"{tuned.untuned_value:.4f} as given, on {counted(tuned.test_users, tuned.test_pairs)}\n"
        for tuned in found
    )
    text = "".join(lines) + "\n" + settings_toml(tuned_settings(settings, found))
    print(text, end="")
    storage = open_output(night.spark, settings).storage
    storage.write(TUNED_FILE, text.encode())
    log.info("Wrote %s.", storage.url(TUNED_FILE))
    if HIDDEN in text:
        log.warning("Secrets in it are replaced by %s. Give them again with --set.", HIDDEN)
