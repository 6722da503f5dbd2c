"""spark-submit jobs/export.py CONF.toml [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
