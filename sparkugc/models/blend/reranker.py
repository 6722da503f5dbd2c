"""The model that ranks the candidates: a linear function of the signals plus one hidden layer."""

from typing import Any, NamedTuple

import numpy as np

from sparkugc.engine.blocks import Array
from sparkugc.engine.compiled import compiled_unordered
from sparkugc.models.blend.signals import ALL_SIGNALS, SIGNALS, USUAL_MATCH, signal_names

HIDDEN_UNITS = 31
TILE = 512
AUTHOR_WEIGHT = 2


class Reranker(NamedTuple):
    """score = x·linear + relu(x·hidden + hidden_bias)·output, for x = (signals - centre) / spread."""

    centre: Array
    spread: Array
    linear: Array
    hidden: Array  # (signals, units). It may have no units.
    hidden_bias: Array
    output: Array

    @classmethod
    def weighing(cls, weights: dict[str, float], has_content: bool = False) -> "Reranker":
        """A weighted sum of these signals."""
        count, linear = len(signal_names(has_content)), [weights.get(name, 0) for name in signal_names(has_content)]
        return cls.of([0] * count, [1] * count, linear, [[]] * count, [], [])

    @classmethod
    def of(cls, *parameters: Any) -> "Reranker":
        return cls(*(np.array(values, np.float32) for values in parameters))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Reranker":
        """A signal that the stored reranker does not know gets no weight."""
        blank = {"centre": 0, "spread": 1, "linear": 0, "hidden": [0] * len(stored["output"])}
        names = signal_names(ALL_SIGNALS[-1] in stored["signals"])
        by_signal = [[stored["signals"].get(name, blank)[field] for name in names] for field in blank]
        return cls.of(*by_signal, stored["hidden_bias"], stored["output"])

    @property
    def has_content(self) -> bool:
        return len(self.linear) > len(SIGNALS)

    def without(self, signals: list[int]) -> "Reranker":
        centre, spread, linear, hidden = (values.copy() for values in self[:4])
        centre[signals], spread[signals], linear[signals], hidden[signals] = 0, 1, 0, 0
        return self._replace(centre=centre, spread=spread, linear=linear, hidden=hidden)

    def with_author_weight(self, weight: float) -> "Reranker":
        """`author_match`, the last signal, then counts this much and nothing else."""
        return self.without([-1])._replace(linear=np.append(self.linear[:-1], np.float32(weight)))

    def to_json(self) -> dict[str, Any]:
        signals = {
            name: {field: getattr(self, field)[place].tolist() for field in self._fields[:4]}
            for place, name in enumerate(signal_names(self.has_content))
        }
        return {"signals": signals, "hidden_bias": self.hidden_bias.tolist(), "output": self.output.tolist()}

    def score(self, signals: Array) -> Array:
        """In tiles of one size, so that no score depends on which others are asked for."""
        weights = np.column_stack([self.hidden, self.linear]) / self.spread[:, None]
        biases = np.append(self.hidden_bias, np.float32(0)) - self.centre @ weights
        scores, tile = np.empty(len(signals), np.float32), np.zeros((TILE, len(self.linear)), np.float32)
        for first in range(0, len(signals), TILE):
            rows = signals[first : first + TILE]
            tile[: len(rows)] = rows
            _add_up(scores[first : first + TILE], tile @ weights, biases, self.output)
        return scores


def untrained(has_times: bool, has_content: bool = False) -> Reranker:
    """For a log too small to learn from, and as the start of learning: each source's order counts."""
    weights = {"abcprec_rank": 0.5, "naive_bayes_rank": 0.2, "creator_rank": 0.2, "taste_cosine": 0.5}
    # A year's silence in place of a week's outweighs the first place in both models that know nothing of time.
    timed = {"trending_rank": 0.3, "trending_alike_rank": 0.4, "quiet": -0.7}
    weights |= timed if has_times else {"embedding_rank": 0.5}
    return Reranker.weighing(weights | USUAL_MATCH | {"author_match": AUTHOR_WEIGHT}, has_content)


@compiled_unordered
def _add_up(scores: Array, products: Array, biases: Array, output: Array) -> None:
    for row in range(len(scores)):
        total = products[row, -1] + biases[-1]
        for unit in range(len(output)):
            total += max(products[row, unit] + biases[unit], np.float32(0)) * output[unit]
        scores[row] = total
