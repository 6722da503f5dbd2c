"""`rollback`: publish an earlier run's tables again."""

from argparse import Namespace

from sparkugc.cli.session import start_session
from sparkugc.config.schema import Settings
from sparkugc.pipeline.rollback import rollback


def main(options: Namespace, settings: Settings) -> None:
    rollback(start_session(settings), settings, options.to, options.force)
