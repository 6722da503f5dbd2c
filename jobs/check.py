"""spark-submit jobs/check.py CONF.toml [--date YYYY-MM-DD] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
