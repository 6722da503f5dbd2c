"""How long a run would take on more cores, from the times of its tasks in Spark's event log.

Each stage's tasks are dealt out again, in their order, over the other number of slots. Stages that ran beside each
other are put one after another, and the time in which no task ran stays as it was. So this errs on the slow side,
but it knows nothing of a network or a shared disk.
"""

import heapq
from collections import defaultdict


def seconds_on(slots, tasks, seconds):
    """`tasks` has the stage, start and end of each, from a run that took these `seconds`."""
    stages, idle, busy_until = defaultdict(list), seconds, 0
    for stage, start, end in sorted(tasks, key=lambda task: task[1]):
        stages[stage].append(end - start)
        idle -= max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)

    def length(times):
        free_at = [0.0] * slots
        for time in times:
            heapq.heapreplace(free_at, free_at[0] + time)
        return max(free_at)

    return idle + sum(map(length, stages.values()))
