"""Fitting the blend's reranker to its examples, with a softmax over each list of candidates."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from sparkugc.engine.blocks import Array, Block, joined, message
from sparkugc.engine.discounts import discount, ideal_dcg
from sparkugc.models.blend.reranker import AUTHOR_WEIGHT, HIDDEN_UNITS, Reranker
from sparkugc.models.blend.signals import CONTENT_GROUPS
from sparkugc.models.factors.optimizers import Adam

CUTOFF = 10
VALIDATED_SHARE = 0.25
# In lists that hold a label: what it takes to learn at all, and to learn a hidden layer.
FEWEST_LISTS, FEWEST_FOR_HIDDEN = 30, 500
LISTS_IN_A_STEP = 64
LINEAR_STEPS, LINEAR_RATE = 150, 0.05
# The pull toward the untrained weights is worth this many lists, so it fades as they grow in number.
PRIOR_LISTS = 30
HIDDEN_EPOCHS, HIDDEN_RATE, HIDDEN_DECAY = 7, 0.02, 0.6
# A warm night shows its few lists to last night's reranker a few times, gently.
WARM_EPOCHS, WARM_RATE = 2, 0.002
# Fewer held lists cannot show what one kind of content is worth. All lists then judge all kinds together, and since
# the weights have seen most of those, the gain must pass this many standard errors.
FEWEST_TO_JUDGE_EACH, ERRORS_ON_ALL_LISTS = 300, 1.5
# A component model replaces the blend if it wins on validation by this many standard errors.
CLEAR_LEAD = 2


@dataclass(frozen=True)
class Examples:
    starts: Array
    signals: Array
    label: Array
    relevant: Array  # each list's labels, among its candidates or not

    def ndcg(self, reranker: Reranker, lists: Array) -> Array:
        found = np.zeros(len(lists))
        for place, (hits, scores) in enumerate(self._scored(reranker, lists)):
            found[place] = discount(np.flatnonzero(hits[np.argsort(-scores, kind="stable")]), CUTOFF).sum()
        return found / ideal_dcg(self.relevant[lists], CUTOFF)

    def loss(self, reranker: Reranker, lists: Array) -> Array:
        scored = ((hits, scores - scores.max()) for hits, scores in self._scored(reranker, lists))
        return np.array([np.log(np.exp(scores).sum()) - hits @ scores / hits.sum() for hits, scores in scored])

    def padded(self, lists: Array) -> tuple[Array, Array]:
        """Each list's entries as a row, and which of them are real."""
        lengths = np.diff(self.starts)[lists]
        places = np.arange(lengths.max())
        return self.starts[lists, None] + np.minimum(places, lengths[:, None] - 1), places < lengths[:, None]

    def _scored(self, reranker: Reranker, lists: Array) -> Iterator[tuple[Array, Array]]:
        for first, last in zip(self.starts[lists], self.starts[lists + 1], strict=True):
            yield self.label[first:last], reranker.score(self.signals[first:last].astype(np.float32))


def fit_reranker(start: Reranker, is_warm: bool, has_times: bool, seed: int, blocks: list[Block]) -> Iterator[Block]:
    """Tells the driver the reranker, and how it and its components did on lists that it had not learned from."""
    given, validation = joined(blocks), dict[str, float]()
    signals = given["signals"].copy() if start.has_content else given["signals"]
    if start.has_content:
        signals[:, -1] = 0
    examples = Examples(np.append(0, np.cumsum(given["length"])), signals, given["label"], given["relevant"])
    usable, has_label = given["has_candidates"] & (given["relevant"] > 0), given["length"] > 0
    # By user, since one user's lists are alike. Last night's reranker has seen none of them.
    held = usable & ((given["fraction"] * 1000 % 1 < VALIDATED_SHARE) | is_warm)
    learner = Learner(examples, start, np.random.default_rng(seed))
    if is_warm:
        validated, reranker = start, learner.fine_tuned(np.flatnonzero(has_label))
    else:
        validated, reranker = learner.trained(np.flatnonzero(has_label & ~held), np.flatnonzero(has_label & held))
    if held.any():
        validation, better = _validate(examples, validated, np.flatnonzero(held), given["eligible"], has_times)
        if better:
            reranker, validation = better, validation | {"blend_replaced": 1}
    if start.has_content:
        # Users who only post give few examples or none. The usual weights stand in for those, and fade as they come.
        behind = PRIOR_LISTS * AUTHOR_WEIGHT / start.linear[-1] + given["authorship"][has_label].sum()
        reranker = reranker.with_author_weight(PRIOR_LISTS * AUTHOR_WEIGHT / behind)
    yield message("reranker", [reranker.to_json(), validation])


def _validate(
    examples: Examples, reranker: Reranker, lists: Array, eligible: Array, has_times: bool
) -> tuple[dict[str, float], Reranker | None]:
    """The figures, and a component model that is clearly better than the blend."""
    ranks = {"abcprec": "abcprec", "naive_bayes": "naive_bayes", "trending" if has_times else "popularity": "trending"}
    components = {
        name: Reranker.weighing({f"{source}_rank": 1, "abcprec_score": 1e-3}, reranker.has_content)
        for name, source in ranks.items()
    }
    found = {name: examples.ndcg(each, lists) for name, each in ({"blend": reranker} | components).items()}
    relevant, eligible = examples.relevant[lists], np.maximum(eligible[lists], examples.relevant[lists])
    best = max(components, key=lambda name: found[name].mean())
    found["chance"] = relevant / eligible * ideal_dcg(eligible, CUTOFF) / ideal_dcg(relevant, CUTOFF)
    figures = {f"{name}_ndcg@{CUTOFF}": float(values.mean()) for name, values in found.items()}
    figures["blend_lists"] = len(lists)
    # One list, or several that score alike, say nothing of the spread. An error of 0 would claim certainty.
    if not np.allclose(found["blend"], found["blend"][0]):
        figures["blend_error"] = float(found["blend"].std(ddof=1) / len(lists) ** 0.5)
    lead = found[best] - found["blend"]
    is_clear = len(lists) >= FEWEST_LISTS and lead.mean() > CLEAR_LEAD * lead.std() / len(lists) ** 0.5
    return figures, components[best] if is_clear else None


class Network(nn.Module):
    """A `Reranker` in the form that can be trained."""

    def __init__(self, start: Reranker) -> None:
        super().__init__()
        self.start, self.centre, self.spread = start, torch.tensor(start.centre), torch.tensor(start.spread)
        self.linear, self.deep = _layer(start.linear[:, None]), nn.Sequential()
        if len(start.output):
            self.deep += nn.Sequential(
                _layer(start.hidden, start.hidden_bias), nn.ReLU(), _layer(start.output[:, None])
            )

    def forward(self, signals: Tensor) -> Tensor:
        x = (signals.float() - self.centre) / self.spread
        return (self.linear(x) + (self.deep(x) if self.deep else 0))[..., 0]

    def as_reranker(self) -> Reranker:
        learned = [values.detach().numpy().T.squeeze() for values in self.parameters()]
        return Reranker.of(*self.start[:2], *learned, *self.start[2 + len(learned) :])


def _layer(weights: Array, bias: Array | None = None) -> nn.Linear:
    layer = nn.Linear(len(weights), weights.shape[1], bias=bias is not None)
    given = {"weight": weights.T} | ({} if bias is None else {"bias": bias})
    layer.load_state_dict({name: torch.tensor(values) for name, values in given.items()})
    return layer


class Learner:
    def __init__(self, examples: Examples, start: Reranker, rng: np.random.Generator) -> None:
        self.examples, self.start, self.rng = examples, start, rng

    def trained(self, fitted: Array, held: Array) -> tuple[Reranker, Reranker]:
        """The reranker from the `fitted` lists alone, and from all. The `held` ones say whether a hidden layer pays."""
        if len(fitted) < FEWEST_LISTS:
            return self.start, self.start
        everything = np.append(fitted, held)
        prior = self._standardised(self.start)
        linear = self._descend(prior, fitted, LINEAR_STEPS, LINEAR_RATE, prior)
        if unhelpful := self._unhelpful_content(linear, held, everything):
            # Blank, they get no gradient, so their weights stay 0.
            self.examples.signals[:, unhelpful] = 0
            prior, linear = prior.without(unhelpful), linear.without(unhelpful)
        if len(fitted) >= FEWEST_FOR_HIDDEN:
            deep = self._with_hidden(linear).without(unhelpful)
            deep = self._descend(deep, fitted, _steps(fitted, HIDDEN_EPOCHS), HIDDEN_RATE)
            if self.examples.loss(deep, held).sum() < self.examples.loss(linear, held).sum():
                return deep, self._descend(deep, everything, _steps(everything, 2), HIDDEN_RATE / 3)
        return linear, self._descend(linear, everything, LINEAR_STEPS // 2, LINEAR_RATE / 2, prior)

    def fine_tuned(self, lists: Array) -> Reranker:
        return self._descend(self.start, lists, _steps(lists, WARM_EPOCHS), WARM_RATE) if len(lists) else self.start

    def _unhelpful_content(self, reranker: Reranker, held: Array, everything: Array) -> list[int]:
        """The signals of each kind of content that does not lower the loss by a standard error. On a small site,
        their noise would make the lists worse."""
        if not reranker.has_content or len(held) < FEWEST_LISTS:
            return []
        groups, lists, errors = CONTENT_GROUPS, held, 1.0
        if len(held) < FEWEST_TO_JUDGE_EACH:
            groups, lists, errors = [list(chain(*CONTENT_GROUPS))], everything, ERRORS_ON_ALL_LISTS
        loss, found = self.examples.loss(reranker, lists), []
        for group in groups:
            gain = self.examples.loss(reranker.without(group), lists) - loss
            found += group if gain.mean() <= errors * gain.std() / len(lists) ** 0.5 else []
        return found

    def _standardised(self, reranker: Reranker) -> Reranker:
        """The same ranking, from signals of mean 0 and spread 1."""
        sample = self.examples.signals[:: len(self.examples.label) // 100_000 + 1].astype(np.float64)
        spread = np.maximum(sample.std(axis=0), 0.05)
        return Reranker.of(sample.mean(axis=0), spread, reranker.linear * spread, *reranker[3:])

    def _with_hidden(self, reranker: Reranker) -> Reranker:
        signals = len(reranker.linear)
        hidden, bias = np.split(self.rng.uniform(-1, 1, (signals + 1, HIDDEN_UNITS)) / signals**0.5, [-1])
        return Reranker.of(*reranker[:3], hidden, bias[0], np.zeros(HIDDEN_UNITS))

    def _descend(
        self, start: Reranker, lists: Array, steps: int, rate: float, prior: Reranker | None = None
    ) -> Reranker:
        network = Network(start)
        linear, parameters = network.linear.weight, list(network.parameters())
        # torch.optim would take as long to import as this does to run.
        memories = [torch.zeros(1, Adam(rate).memory_width(values.numel())) for values in parameters]
        order = np.concatenate([self.rng.permutation(lists) for _ in range(steps * LISTS_IN_A_STEP // len(lists) + 1)])
        size = min(LISTS_IN_A_STEP, len(lists))
        for step in range(steps):
            entries, real = self.examples.padded(order[step * size : (step + 1) * size])
            scores = network(torch.from_numpy(self.examples.signals[entries]))
            labels = torch.from_numpy(self.examples.label[entries] * real)
            log_chances = scores.masked_fill(torch.from_numpy(~real), -1e4).log_softmax(dim=1)
            # A busy user's list counts for more than a quiet one's, but not in proportion.
            labels /= labels.sum(dim=1, keepdim=True).sqrt()
            loss = -(log_chances * labels).sum() / labels.sum()
            if prior:
                loss = loss + (linear - torch.tensor(prior.linear)).square().sum() * PRIOR_LISTS / len(lists) / 2
            adam = Adam(rate * (1 - step / steps))
            for values, gradient, memory in zip(
                parameters, torch.autograd.grad(loss, parameters), memories, strict=True
            ):
                decay = 0 if values is linear else adam.learning_rate * HIDDEN_DECAY
                values.data.mul_(1 - decay).add_(adam.step(gradient.reshape(1, -1), memory).view_as(values))
        return network.as_reranker()


def _steps(lists: Array, epochs: int) -> int:
    return ceil(epochs * len(lists) / LISTS_IN_A_STEP)
