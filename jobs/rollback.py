"""spark-submit jobs/rollback.py CONF.toml --to RUN_ID [--force] [--set key=value]..."""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["rollback", *sys.argv[1:]]))
