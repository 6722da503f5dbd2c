"""spark-submit jobs/erase.py CONF.toml [--dry-run] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["erase", *sys.argv[1:]]))
