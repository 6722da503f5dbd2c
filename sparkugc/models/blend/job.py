"""The blend as Spark stages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import ceil, inf
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkugc.data.dataset import Dataset
from sparkugc.data.splits import lot
from sparkugc.engine.blocks import NO_CREATOR, Block, Step, read_message
from sparkugc.engine.exchange import OnSpark, collect_blocks, exchange, gather, only, pack
from sparkugc.engine.memory_exchange import Deferred, InMemory
from sparkugc.models.blend.candidates import Sources
from sparkugc.models.blend.examples import Lesson, gather_examples
from sparkugc.models.blend.graph import Graph, index_side, sweep
from sparkugc.models.blend.reranker import Network
from sparkugc.models.naive_bayes.scorer import NEIGHBOURS
from sparkugc.retrieval.job import Extra, Ranker, history_of, item_blocks, scan_inputs
from sparkugc.retrieval.layout import Layout

# A graph with fewer edges stays in one task, which then goes through all its days by itself.
EDGES_PER_TASK = 5_000_000
GRAPH_KINDS = ("user.edges", "item.edges", "start")

# The network as JSON, and its validation.
Learned = tuple[dict[str, Any], dict[str, float]]


@dataclass(frozen=True)
class Ingredients:
    """The blend's parts as one ranker, and what the graph needs besides the log."""

    ranker: Ranker  # without a layout's signals, so not yet able to rank
    sources: Sources
    start: DataFrame  # user, vector
    width: int
    half_life: float | None


def graph_parts(pairs: int, items: int) -> int:
    return ceil((pairs + 4 * items) / EDGES_PER_TASK)


def fans(dataset: Dataset) -> DataFrame:
    """user, fan, items: how many of the user's items each other creator has consumed."""
    creators = dataset.per_user(dataset.items.select(F.col("creator").alias("user")).distinct())
    pairs = dataset.pairs.where(F.col("creator") != NO_CREATOR).join(creators, "user", "left_semi")
    return pairs.groupBy("creator", "user").count().toDF("user", "fan", "items")


def todays_signals(dataset: Dataset, given: Ingredients, layout: Layout) -> Extra:
    graph, cluster = _graph(dataset, given), dataset.cluster
    indexed = _indexed(dataset, graph, given.start)
    if graph.parts == 1:
        users = items = cluster.keep(exchange(partial(_describe_alone, graph, layout, dataset.idle_days), 1, indexed))
    else:
        users, items = sweep(graph, layout, OnSpark(cluster, graph.parts), cluster.keep(indexed), dataset.idle_days)
    return Extra([only(users, "user_signals")], [only(items, "item_signals")])


def prepare_lessons(
    dataset: Dataset, given: Ingredients, lessons: list[Lesson], start: Network | None, seed: int
) -> Callable[[], Learned]:
    """`given` was fitted without the lessons' labels. What is left to call has few tasks."""
    graph, ranker = _graph(dataset, given), given.ranker
    blocks = graph.parts * ceil(item_blocks(dataset, ranker.values) / graph.parts) if graph.parts > 1 else 1
    layout = Layout(graph.parts, ceil(dataset.user_count / graph.parts), blocks)
    is_asked = F.lit(False)
    for lesson in lessons:
        is_asked |= (
            (F.col("age") <= lesson.now)
            & (F.col("age") > lesson.now - 1)
            & (lot(seed, "user", salt="asked") < lesson.share)
        )
    asked = dataset.cluster.keep(dataset.pairs.where(is_asked).select("user").distinct())
    ranker = replace(
        ranker,
        users=ranker.users.join(asked, "user", "left_semi").withColumn("lot", lot(seed, "user", salt="asked")),
        history_columns=[*ranker.history_columns, "age"],
    )
    history = history_of(dataset, ranker).join(dataset.per_user(asked), "user", "left_semi")
    own, streamed = scan_inputs(replace(dataset, blocked_creators=None), ranker, history, layout)
    gathering = partial(gather_examples, graph, layout, given.sources, lessons)
    fit = Deferred("models.blend.fitting.fit_network", (start, given.half_life is not None, seed))
    cluster, inputs = dataset.cluster, ([_indexed(dataset, graph, given.start)], own, streamed)
    kept = [cluster.keep(reduce(DataFrame.union, each)) for each in inputs]

    def learn() -> Learned:
        if graph.parts == 1:
            learned = exchange(partial(_learn_alone, gathering, fit), 1, *kept)
        else:
            examples = gathering(OnSpark(cluster, graph.parts), kept[0], [kept[1]], [kept[2]])
            learned = exchange(fit, 1, *examples, pack(cluster.spark.range(1), F.lit(0), 1, "even if none"))
        network, validation = read_message(collect_blocks(cluster.keep(learned))[0])
        return network, validation

    return learn


def _graph(dataset: Dataset, given: Ingredients) -> Graph:
    sizes = dataset.user_count, dataset.item_count, dataset.pair_count
    return Graph(graph_parts(dataset.pair_count, dataset.item_count), *sizes, given.width, given.half_life)


def _indexed(dataset: Dataset, graph: Graph, start: DataFrame) -> DataFrame:
    born = dataset.per_item(dataset.items.select("item", F.col("age").alias("born")))
    weight = (F.col("weight") / dataset.mean_weight).cast("float").alias("weight")
    one, parts = F.lit(1).cast("float"), graph.parts
    edges = dataset.pairs.join(born, "item", "inner").select(
        "user", "item", "age", weight, F.lit(False).alias("made"), "born"
    )
    # An undated item's age is that of its first event. Taken for its creation, that would tell a lesson its labels.
    created = F.lit(inf) if dataset.items_are_undated else F.col("age")
    edges = edges.union(dataset.items.select("creator", "item", created, one, F.lit(True), "age"))
    everyone = dataset.users.select("user", F.lit(NO_CREATOR), F.lit(0.0), one, F.lit(False), F.lit(0.0))
    return (
        gather(
            edges.where(F.col("user") != NO_CREATOR).union(everyone),
            F.col("user") % parts,
            parts,
            partial(index_side, graph, "user"),
        )
        .union(gather(edges, F.col("item") % parts, parts, partial(index_side, graph, "item")))
        .union(pack(start, F.col("user") % parts, parts, "start"))
    )


def _describe_alone(graph: Graph, layout: Layout, now: float, part: int, inbox: Iterable[Block]) -> Iterator[Block]:
    memory = InMemory()
    for blocks in sweep(graph, layout, memory, list(inbox), now):
        yield from memory.only(blocks, "user_signals", "item_signals")


def _learn_alone(gathering: Any, fit: Step, part: int, inbox: Iterable[Block]) -> Iterable[Block]:
    memory, blocks = InMemory(), list(inbox)
    own = memory.only(blocks, "users", "history", "fans")
    streamed = [block for block in blocks if block.kind.startswith(("items", NEIGHBOURS))]
    examples = gathering(memory, memory.only(blocks, *GRAPH_KINDS), [own], [streamed])
    return fit(part, [block for each in examples for block in each])
