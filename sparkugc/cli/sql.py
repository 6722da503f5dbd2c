"""`sql`: query the published tables."""

import sys
from argparse import Namespace

from sparkugc.config.loading import run_date
from sparkugc.config.schema import Settings
from sparkugc.engine.connectors import session_defaults
from sparkugc.engine.session import sql_settings, start_spark
from sparkugc.output.output import open_output
from sparkugc.output.query import print_query


def main(options: Namespace, settings: Settings) -> None:
    run_date(options.date, settings.timezone)
    spark = start_spark(settings.spark, session_defaults(settings))
    with sql_settings(spark, {"spark.sql.session.timeZone": settings.timezone}):
        print_query(open_output(spark, settings, may_create=False), options.query, options.format, sys.stdout)
