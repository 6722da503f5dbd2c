"""spark-submit jobs/show.py CONF.toml --user ID | --item ID"""

import sys

from sparkugc.cli import main

if __name__ == "__main__":
    sys.exit(main(["show", *sys.argv[1:]]))
