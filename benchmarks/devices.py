"""Training on one CPU core and on the GPU, without Spark.

python -m benchmarks.devices [--shape reddit]
"""

import argparse
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.generate import SHAPES, generate
from sparkugc.models.factors import Abcprec
from sparkugc.training.arrays import fit_arrays
from sparkugc.training.plan import Plan

EPOCHS = 3

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", choices=SHAPES, default="reddit")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2048, 16384])
    options = parser.parse_args()
    shape = SHAPES[options.shape]
    (user, item), _, creator = generate(shape, seed=1)
    # As in a Spark task.
    torch.set_num_threads(1)
    threadpool_limits(1)

    def fit(device, batch_size, pairs):
        plan = Plan(
            Abcprec(64), shape.users, shape.items, pairs, 1, device=device, batch_size=batch_size, epochs=EPOCHS
        )
        return fit_arrays(
            plan, user[:pairs], item[:pairs], creator, np.zeros(shape.users, np.float32), np.zeros(pairs, bool)
        )

    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        fit(device, 2048, 10_000)
        for batch_size in options.batch_sizes:
            started = time.perf_counter()
            _, course = fit(device, batch_size, len(user))
            seconds = (time.perf_counter() - started) / EPOCHS
            print(f"{device}, batch {batch_size}: {seconds:.2f} s an epoch, last loss {course.curve[-1]['loss']:.4f}")
