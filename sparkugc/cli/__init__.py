"""The `sparkugc` command."""

from sparkugc.cli.entry import main

__all__ = ["main"]
