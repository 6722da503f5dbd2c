"""Failures that the user can mend. The command prints them without a stack trace."""

from collections.abc import Iterable
from difflib import get_close_matches


class SparkugcError(Exception):
    exit_status = 1


class InputError(SparkugcError):
    """The configuration or the input is wrong."""

    exit_status = 2


class SpellingError(InputError):
    """A rule names an id that looks like another spelling of a known one."""


class TrainingError(SparkugcError):
    """Training gave no usable model."""


class GateError(SparkugcError):
    """A check before publication refused the run."""

    exit_status = 3


class OutputBusyError(SparkugcError):
    """Another run holds the output."""


class ExportError(SparkugcError):
    """A server did not take the lists."""


class UnavailableError(SparkugcError):
    """A store is down or a disk is full."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    nearest = get_close_matches(wrong, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(names)}."
