"""`report`: one page for the site's owner."""

from argparse import Namespace

from sparkugc.cli.session import start_session
from sparkugc.config.schema import Settings
from sparkugc.pipeline.report import report


def main(options: Namespace, settings: Settings) -> None:
    print(report(settings, spark=start_session(settings, ())))
