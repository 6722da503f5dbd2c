"""`run`, and its stages `features`, `train` and `recommend`."""

from argparse import Namespace

from sparkugc.cli.start import start_night
from sparkugc.config.schema import Settings
from sparkugc.pipeline import night


def main(options: Namespace, settings: Settings) -> None:
    getattr(night, options.command)(start_night(options, settings))
