"""Training at 1 and 32 partitions, through the steps that Spark runs, in one process."""

from collections import Counter

from threadpoolctl import threadpool_limits

from benchmarks.in_memory import ndcg_of_vectors, timed_fit
from sparkugc.config.loading import load_settings
from sparkugc.data.log import MOST_VALIDATED, VALIDATION_SHARE
from sparkugc.engine.blocks import of_kind
from sparkugc.engine.engine import InMemory


class Counting(InMemory):
    """Notes the bytes that the last round addressed to each partition, and that each sent back."""

    def run(self, step, tasks, *inputs):
        made = super().run(step, tasks, *inputs)
        if trained := of_kind(self.listed(made), "trained"):
            self.received, self.sent = Counter(), Counter()
            for block in self.listed(*inputs):
                self.received[block.to] += size_of(block)
            for block in trained:
                self.sent[block.sender] += size_of(block)
        return made


def size_of(block):
    return sum(array.nbytes for array in block.arrays.values())


def main(site, options):
    log, given = site.indexed, load_settings(site.conf("abcprec"), site.overrides).train
    for partitions in (1, 32):
        engine = Counting()
        with threadpool_limits(1):
            seconds, vectors, history = timed_fit(
                log,
                min(VALIDATION_SHARE, MOST_VALIDATED / len(log.user)),
                engine,
                partitions=partitions,
                **given.model_dump(include={"stopping"}, exclude_none=True),
            )
        moved = engine.received.total() + engine.sent.total()
        print(
            f"{len(engine.sent)} partitions trained: nDCG@10 {ndcg_of_vectors(site, *vectors):.4f} "
            f"after {len(history.curve)} rounds, "
            f"{seconds:.0f} core-seconds; the largest receives {max(engine.received.values()) / 2**20:.1f} MB, "
            f"and a round moves {moved / 2**20:.0f} MB",
            flush=True,
        )
