"""spark-submit jobs/recommend.py CONF.toml [--date YYYY-MM-DD] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["recommend", *sys.argv[1:]]))
