"""spark-submit jobs/backfill.py CONF.toml --from YYYY-MM-DD --to YYYY-MM-DD [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["backfill", *sys.argv[1:]]))
