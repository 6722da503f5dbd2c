"""When validation says to stop, and which epoch to keep."""

from collections.abc import Mapping

from sparkugc.models.factors.plan import Plan

# The least gain that counts, as a share of the figure. Training goes on while either gains: nDCG
# alone is too noisy on a small log, and AUC alone levels off while the top of the lists improves.
LEAST_GAIN = {"ndcg@100": 0.01, "auc": 0.002}
# With fewer held-out pairs, validation is too noisy to act on.
FEWEST_VALIDATED = 200
# About this many held-out pairs make a figure's noise equal to its least gain.
PAIRS_FOR_LEAST_GAIN = 20_000
# For each loss: the figure that chooses the epoch, and how many epochs without a gain end the training.
WATCHED = {"softmax": ("ndcg@100", 2), "bpr": ("auc", 4)}
# Vectors start near zero, so the first epochs can show no gain although plenty is to come.
FEWEST_EPOCHS = 5
# Once no figure gains this many times its least, the epoch that is already trained and the closing one take in most of
# what is left.
THRIFT = 15


class EarlyStopping:
    def __init__(self, plan: Plan) -> None:
        self._figure, patience = WATCHED[plan.loss]
        # Averaging slows progress a little, so many partitions wait longer for less.
        self._patience = round(patience * max(plan.partitions / 4, 1) ** 0.5)
        self._thrift = THRIFT / max(plan.partitions / 2, 1) ** 0.5 if plan.is_thrifty else None
        self._last_gain, self._at_last_gain = 0, dict.fromkeys(LEAST_GAIN, 0.0)
        self._highest = dict.fromkeys(LEAST_GAIN, 0.0)
        # Of each epoch, in multiples of the least.
        self._gains: list[float] = []

    def prefers(self, epoch: int, figures: Mapping[str, float]) -> bool:
        """Take note of an epoch's figures, and say whether it replaces the epoch kept so far."""
        for name, gain in LEAST_GAIN.items():
            if figures[name] > self._at_last_gain[name] * (1 + gain):
                self._last_gain, self._at_last_gain[name] = epoch, figures[name]
        if all(self._highest.values()):
            self._gains.append(max((figures[name] / self._highest[name] - 1) / LEAST_GAIN[name] for name in LEAST_GAIN))
        self._highest = {name: max(highest, figures[name]) for name, highest in self._highest.items()}
        # A dip within the noise of validation is no reason to go back to an earlier epoch.
        noise = LEAST_GAIN[self._figure] * max(PAIRS_FOR_LEAST_GAIN / figures["validated"], 1) ** 0.5
        return figures[self._figure] >= self._highest[self._figure] * (1 - noise)

    def trusts_next(self, epoch: int) -> bool:
        """Whether to take the next epoch unseen, which spares a large log a copy of its rows to go back to."""
        return self._has_taken_off or (bool(self._thrift) and not epoch)

    @property
    def _has_taken_off(self) -> bool:
        """Small gains before any large one are a slow start, not the end."""
        return bool(self._thrift) and max(self._gains, default=0) > THRIFT

    def is_over(self, epoch: int) -> bool:
        if self._thrift and self._has_taken_off and self._gains[-1] < self._thrift:
            return True
        return epoch >= FEWEST_EPOCHS and epoch - self._last_gain >= self._patience
