"""`rollback`: publish an earlier run's tables again."""

from argparse import Namespace

from sparkugc.config.schema import Settings
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.session import start_spark
from sparkugc.pipeline.rollback import rollback


def main(options: Namespace, settings: Settings) -> None:
    rollback(start_spark(settings.spark, session_defaults(settings)), settings, options.to, options.force)
