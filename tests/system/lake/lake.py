"""What the tests of the lake have in common: a small log, its configuration, and the jars."""

import json

import pytest
from logs import forum
from processes import ROOT

from sparkugc.engine.versions import PACKAGES, spark_line

BRIEF = "[model]\nname = 'popularity'\n[recommend]\ntop_n = 3"
DAYS = ["2023-12-29", "2023-12-30", "2023-12-31"]
LOG = forum(users=30, days=8, posts_a_day=6, events_a_day=60)
JARS = sorted(map(str, (ROOT / "build/jars" / spark_line()).glob("*.jar")))
TABLE_NAMES = ("recommendations", "latest_recommendations")
SECRET = "correct-horse-battery"
HAS_ICEBERG = spark_line() in PACKAGES["iceberg"]
ICEBERG = pytest.mark.skipif(not HAS_ICEBERG, reason="Iceberg has no build for this Spark")


def configuration(folder, **output):
    conf = LOG.write(folder, BRIEF)
    conf.write_text(
        conf.read_text().partition("[output]")[0]
        + "[output]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in output.items())
    )
    return conf
