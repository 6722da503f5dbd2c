"""Single stages in a warm session, from the model that a run has stored. Prints seconds as JSON.

python -m benchmarks.warm_stages CONF.toml
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from statistics import median

from sparkugc import Community
from sparkugc.cluster.session import start_spark
from sparkugc.config.loading import load_settings
from sparkugc.features.role_similarity import role_similarity
from sparkugc.lake.manifest import MODEL, Manifest
from sparkugc.lake.model_store import load_model
from sparkugc.lake.storage import open_storage


def warm_seconds(make_table):
    """The median of three runs after a first."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(4):
            started = time.perf_counter()
            make_table().write.parquet(folder, mode="overwrite")
            seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


if __name__ == "__main__":
    settings = load_settings(sys.argv[1])
    spark = start_spark(settings.spark)
    storage = open_storage(spark, settings.output.path)
    with Community(spark=spark, settings=settings) as community:
        dataset = community.dataset
        community.use_model(load_model(storage, Manifest.read(storage).latest()[MODEL]))
        # The peers, too, start from factors in memory.
        tables = {name: dataset.cluster.keep(table) for name, table in community.model.tables.items()}
        community.model = replace(community.model, tables=tables)
        stages = {
            "role_similarity": lambda: dataset.with_ids(role_similarity(dataset)),
            "recommend": lambda: community.table("recommendations"),
        }
        print(json.dumps({name: warm_seconds(stage) for name, stage in stages.items()}))
