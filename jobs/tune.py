"""spark-submit jobs/tune.py CONF.toml [--date YYYY-MM-DD] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
