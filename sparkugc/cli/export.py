"""`export`: copy the current lists to the servers of [export]."""

from argparse import Namespace

from sparkugc.cli.session import start_session
from sparkugc.config.schema import Settings
from sparkugc.pipeline.export import export, servers


def main(options: Namespace, settings: Settings) -> None:
    export(settings, spark=start_session(settings, [module.__name__ for module, _ in servers(settings).values()]))
