"""About how long each stage of a cold run takes. The rates are fitted to the runs in docs/performance.md."""

from dataclasses import dataclass
from math import ceil

from sparkugc.config.schema import Settings
from sparkugc.data.dataset import FEWEST_PAIRS_PER_TASK
from sparkugc.models.blend.job import graph_parts
from sparkugc.models.factors.equations import factor_model_of
from sparkugc.models.factors.job import default_partitions
from sparkugc.models.factors.plan import is_thrifty
from sparkugc.models.registry import recommender_for
from sparkugc.retrieval.approximate import is_approximate

USUAL_EPOCHS, USUAL_DEAR_EPOCHS = 13, 6
MICRO = 1e-6
# Features and writes share the slots with other stages, and so last this many times their own work.
BESIDE_OTHERS = 1.6


@dataclass(frozen=True)
class Workload:
    users: int
    items: int
    pairs: int
    readers: int
    companions: int  # pairs of items in one user's history
    slots: int


def estimate_seconds(work: Workload, settings: Settings) -> dict[str, float]:
    """By the names of `runs.stage_seconds`: a fixed cost, and core-seconds over the tasks that can share them."""
    name, (users, items, pairs) = settings.model.name, (work.users, work.items, work.pairs)
    slots, width = min(work.slots, 1 + pairs // FEWEST_PAIRS_PER_TASK), settings.model.dimensions / 64
    recommender, is_blend, has_vectors = recommender_for(name), name == "blend", bool(factor_model_of(name))
    used, fits = recommender.features_used(settings), 1 + is_blend
    seconds = {"checkpoint": 1 + MICRO * (1.5 * pairs + 2 * items) / slots}
    if "role_similarity" in used:
        others = min(users, settings.similarity_users)
        seconds["role_similarity"] = 3 + fits * MICRO * pairs * (1.5 + 1e-6 * others) / slots
    neighbours = 0
    if "cooccurrence" in used or settings.recommend.similar_items:
        neighbours = min(work.companions // 2, (recommender.counting(settings, items).neighbours or items) * items)
        counting = MICRO * (5 * pairs + 8 * items + 0.02 * work.companions + 0.1 * neighbours)
        seconds["cooccurrence"] = fits * (2.5 + counting / slots)
    if has_vectors:
        parts = settings.train.partitions or default_partitions(pairs)
        moved = (parts > 1) * (0.5 + MICRO * width * 5 * min(pairs, items * parts**0.6) / min(parts, work.slots))
        epoch = moved + MICRO * width * 2 * pairs / parts * ceil(parts / work.slots)
        is_dear = is_thrifty(settings.train.stopping, settings.train.loss, pairs)
        epochs = settings.train.epochs or (USUAL_DEAR_EPOCHS if is_dear else USUAL_EPOCHS)
        seconds["train"] = 3 + fits * (2 + MICRO * (4 * pairs + 8 * items) / slots) + (epochs + 2 * is_blend) * epoch
    if is_blend:
        parts = graph_parts(pairs, items)
        graph = MICRO * (4 * pairs + 16 * items) * (2 / min(parts, slots) if parts > 1 else 1)
        seconds |= {"blend": 11 + 1.5 * graph + MICRO * neighbours / slots, "signals": 2 + 0.7 * graph}
    scoring = 4e-4 * width * items * has_vectors
    if has_vectors and is_approximate(work.readers, items, settings):
        seconds["index"], scoring = 4 + MICRO * width * 20 * items / slots, 400 + scoring / 5
    each_reader = scoring + settings.recommend.top_n * (8 if is_blend else 3)
    seconds["recommend"] = 2 + MICRO * (work.readers * each_reader + 2 * pairs + 0.5 * neighbours) / slots
    vectors = 25 * width * has_vectors * (users + items)
    seconds["write"] = 1.5 + has_vectors + MICRO * (pairs + 2 * neighbours + vectors) / slots
    overlapping = ("role_similarity", "cooccurrence", "write")
    return {stage: alone * (BESIDE_OTHERS if stage in overlapping else 1) for stage, alone in seconds.items()}
