"""spark-submit jobs/report.py CONF.toml [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
