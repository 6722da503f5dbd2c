"""One log's features, each computed once and only if something asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from threading import Lock

from sparkugc.config.schema import NaiveBayes, Settings
from sparkugc.data.log import IndexedLog
from sparkugc.engine.engine import Blocks
from sparkugc.features.content import content
from sparkugc.features.cooccurrence import cooccurrence
from sparkugc.features.coverage import coverage
from sparkugc.features.popularity import popularity
from sparkugc.features.role_similarity import role_similarity
from sparkugc.features.text_vectors import CACHE_KINDS, TextModel, text_vectors
from sparkugc.features.trending import trending

FEATURE_TABLES = ("popularity", "coverage", "role_similarity", "cooccurrence")


@dataclass(frozen=True)
class Given:
    """What is not worked out from the log."""

    text_probe: Sequence[int] | None = None
    text_vectors: Blocks = field(default_factory=Blocks)  # of earlier runs
    # Of a stored model.
    half_life: float | None = None
    content_axes: Blocks | None = None


class Features:
    """Any thread may ask for a feature. One that comes second waits for the first."""

    def __init__(self, log: IndexedLog, settings: Settings, given: Given | None = None) -> None:
        self.log, self._settings = log, settings
        self.given = given or Given()
        self._made: dict[tuple[str, object], Blocks] = {}
        self._locks: dict[tuple[str, object], Lock] = {}

    def on(self, log: IndexedLog) -> "Features":
        """For the same log on another engine, which holds whatever is not computed yet."""
        other = Features(log, self._settings, self.given)
        other._made |= self._made
        return other

    @property
    def popularity(self) -> Blocks:
        return self._once("popularity", popularity)

    @property
    def coverage(self) -> Blocks:
        return self._once("coverage", coverage, self.popularity)

    @property
    def role_similarity(self) -> Blocks:
        return self._once("role_similarity", partial(role_similarity, self._settings.similarity_users), self.popularity)

    @property
    def trending(self) -> Blocks:
        return self._once("trending", partial(trending, half_life=self.given.half_life), self.popularity)

    @property
    def text_vectors(self) -> Blocks:
        if not (model := self._settings.content.model):
            return Blocks()
        program = partial(text_vectors, TextModel(model, self._settings.train.device))
        # Even a small log has texts enough for every core.
        return self._once("embed", program, self.given.text_vectors.only(*CACHE_KINDS), alone=False)

    @property
    def content(self) -> Blocks:
        program = partial(content, len(self.given.text_probe or ()))
        return self._once("content", program, self.text_vectors, *filter(None, [self.given.content_axes]))

    def cooccurrence(self, settings: NaiveBayes) -> Blocks:
        inputs = self.popularity, self.coverage if settings.panel < 1 else Blocks()
        variant = settings.panel, settings.max_history, settings.neighbours
        return self._once("cooccurrence", partial(cooccurrence, settings), *inputs, variant=variant)

    def table(self, name: str, settings: NaiveBayes) -> Blocks:
        return self.cooccurrence(settings) if name == "cooccurrence" else getattr(self, name)

    @property
    def approximations(self) -> dict[str, float]:
        """The share of the users that each feature so far was estimated from, where that is not all."""
        figures = (figure for made in list(self._made.values()) for figure in made.figures.items())
        return {name: share for name, share in figures if name.endswith("_sample") and share < 1}

    @property
    def counts(self) -> dict[str, int]:
        """Of the work done so far, for the run's record."""
        return {"embedded_texts": made.figures["embedded_texts"]} if (made := self._made.get(("embed", None))) else {}

    def _once(
        self,
        name: str,
        program: Callable[..., Blocks],
        *inputs: Blocks,
        variant: object = None,
        alone: bool | None = None,
    ) -> Blocks:
        with self._locks.setdefault(key := (name, variant), Lock()):
            if key not in self._made:
                others = sum(made == name for made, _ in list(self._made))
                self._made[key] = self.log.compute(
                    f"{name}_{others}" if others else name, program, *inputs, alone=alone
                )
        return self._made[key]
