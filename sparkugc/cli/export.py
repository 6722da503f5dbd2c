"""`export`: copy the current lists to the servers of [export]."""

from argparse import Namespace

from sparkugc.cli.session import start_session
from sparkugc.config.schema import Settings
from sparkugc.pipeline.export import export


def main(options: Namespace, settings: Settings) -> None:
    export(settings, spark=start_session(settings))
