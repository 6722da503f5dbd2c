"""Training and scoring on one CPU core and on the GPU, and scoring in plain torch."""

import time

import torch
from threadpoolctl import threadpool_limits

from benchmarks.in_memory import item_block, timed_fit, top_n
from benchmarks.site import TOP_N

EPOCHS, BATCH_SIZES, PLAIN_TILE = 3, (4096, 16384), 1024


def plain_top_n(log, queries, keys, biases):
    keys, biases, seen = torch.from_numpy(keys).cuda(), torch.from_numpy(biases).cuda(), log.consumed_or_own()
    for first in range(0, len(queries), PLAIN_TILE):
        scores = torch.addmm(biases, torch.from_numpy(queries[first : first + PLAIN_TILE]).cuda(), keys.T)
        scores[
            tuple(torch.from_numpy(each).long().cuda() for each in seen[first : first + len(scores)].nonzero())
        ] = -torch.inf
        scores.topk(TOP_N).indices.cpu()


def main(site, options):
    log, devices = site.indexed, ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

    def report(name, work):
        for _ in range(2):
            started = time.perf_counter()
            work()
        print(f"top N, {name}: {time.perf_counter() - started:.2f} s", flush=True)

    # As in a Spark task.
    with threadpool_limits(1):
        for device in devices:
            timed_fit(log, device=device, epochs=1)
            for size in BATCH_SIZES:
                seconds, (queries, keys, biases), history = timed_fit(
                    log, device=device, batch_size=size, epochs=EPOCHS
                )
                print(
                    f"{device}, batch {size}: {seconds / EPOCHS:.2f} s an epoch, loss {history.curve[-1]['loss']:.4f}"
                )
        for device in devices:
            report(device, lambda device=device: top_n(log, queries, [item_block(log, keys, biases)], device=device))
        if "cuda" in devices:
            report("plain torch on the GPU", lambda: plain_top_n(log, queries, keys, biases))
