"""The `sparkugc` command. Spark is imported only once the settings have proved sound."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module

from sparkugc.cli.arguments import build_parser
from sparkugc.cli.outages import outages_explained
from sparkugc.config.limits import excerpt
from sparkugc.config.loading import load_settings
from sparkugc.config.secrets import redact
from sparkugc.errors import SparkugcError
from sparkugc.progress import BarAwareHandler, log, stage_log
lazy from sparkugc.engine.session import has_jvm_ended

# Spark's messages may quote a whole query.
LONGEST_LINE = 1500


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    handler = BarAwareHandler()
    handler.setFormatter(RedactingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    stage_log.setLevel(logging.NOTSET)
    try:
        if "conf" in options:
            settings = load_settings(options.conf, options.set)
            with outages_explained(settings):
                _command(options)(options, settings)
        else:
            _command(options)(options)
    except SparkugcError as error:
        print(
            "\n".join(excerpt(line, LONGEST_LINE) for line in redact(f"sparkugc: {error}").splitlines()),
            file=sys.stderr,
        )
        return error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        sys.stdout = None
    except Exception:
        if has_jvm_ended():
            log.error("Spark's JVM has ended, most likely for lack of memory. Raise driver.memory under [spark].")
        else:
            log.exception("The run failed.")
        return 1
    return 0


def _command(options: Namespace) -> Callable[..., None]:
    """Only this command's module is loaded: Spark takes a second, and the libraries of `evaluate` several."""
    return import_module(f"sparkugc.cli.{options.module}").main


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))
