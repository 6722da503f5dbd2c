"""spark-submit jobs/nightly.py CONF.toml [--date YYYY-MM-DD] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
