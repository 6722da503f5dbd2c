"""spark-submit jobs/refresh.py CONF.toml [--at TIME] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["refresh", *sys.argv[1:]]))
