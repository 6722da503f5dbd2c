"""spark-submit jobs/check.py CONF.toml"""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
