"""What only a task can tell, since the driver seldom has the executors' hardware or their Python."""

import platform
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from pyspark.sql import SparkSession

from sparkugc.config.schema import Settings
from sparkugc.data.reading.faults import last_line
from sparkugc.engine.devices import has_gpu
from sparkugc.engine.outages import unavailable
from sparkugc.engine.probes import ask
from sparkugc.engine.session import task_slots
from sparkugc.errors import InputError
from sparkugc.features.text_vectors import PROBE, TextModel
from sparkugc.models.factors.equations import factor_model_of

LIBRARIES = ("sparkugc", "torch", "numba", "numpy", "pyarrow", "scipy")


def check_device(spark: SparkSession, settings: Settings) -> None:
    if settings.train.device == "cuda" and factor_model_of(settings.model.name) and not all(ask(spark, has_gpu, 1)):
        raise InputError('train.device is "cuda", but a task found no GPU. Use "auto" or "cpu".')


def probe_text_model(spark: SparkSession, settings: Settings) -> list[int] | None:
    """The text model's vector of a fixed sentence, from a task, which thereby shows that it can load the model."""
    if not (name := settings.content.model):
        return None
    (answer,) = ask(spark, partial(_probe, TextModel(name, settings.train.device)), 1)
    if "error" in answer:
        raise InputError(f"content.model: a task cannot load {name!r}. {answer['error']}")
    return answer["vector"]


def executors_environment(spark: SparkSession) -> dict[str, str]:
    try:
        answers = ask(spark, _describe_environment, task_slots(spark))
    except Exception as error:
        raise unavailable(error) or InputError(
            f"A task could not run sparkugc: {last_line(error)}\nEvery executor needs a Python in which it is "
            "installed, named by PYSPARK_PYTHON or spark.pyspark.python."
        ) from None
    for found in answers:
        if found["sparkugc"] != version("sparkugc"):
            raise InputError(
                f"An executor has sparkugc {found['sparkugc']}, and the driver {version('sparkugc')}. "
                "Install the same release."
            )
    return dict(answers[0])


def _probe(model: TextModel) -> dict[str, Any]:
    try:
        return {"vector": model.embed([PROBE])[0].tolist()}
    except ModuleNotFoundError as error:
        return {"error": f"{error}. Install the extra `text` on every executor: pip install 'sparkugc[text]'."}
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        return {
            "error": f"{cause}\nName a sentence-transformers model on the hub, or a folder that every executor has."
        }


def _describe_environment() -> dict[str, str]:
    import torch

    found = {"Python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
    # Its distribution has several names, and on macOS importing it beside torch can crash the process.
    found["faiss"] = "present" if find_spec("faiss") else "missing"
    return found | {"GPUs": str(torch.cuda.device_count())}
