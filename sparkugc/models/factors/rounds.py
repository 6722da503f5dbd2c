"""The rounds that make one model of many partitions, and when to stop them.

The same loop drives Spark stages, or runs in memory: inside the one task of a single partition,
or on a machine without Spark.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from sparkugc.engine.memory_exchange import Deferred, Exchange
from sparkugc.errors import TrainingError
from sparkugc.models.factors.plan import STATE_TABLES, Plan
from sparkugc.models.factors.regularisation import regularised, strengthened
from sparkugc.models.factors.stopping import FEWEST_VALIDATED, LEAST_GAIN, EarlyStopping
from sparkugc.progress import log

EPOCHS_WITHOUT_VALIDATION = 15
# Under the softmax, Adagrad alone leaves the steps of rare rows too long to settle.
DECAY = 0.9
DIVERGED = 3
# A warm start takes up the learning rate at this epoch of a cold one, and trains this many epochs if every pair is new.
WARM_FROM_EPOCH = 6
WARM_EPOCHS = 10


@dataclass
class Course:
    """What a training did: the settings that it chose, and each epoch's figures."""

    chosen: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    curve: list[dict[str, float]] = field(default_factory=list)


class Training[Blocks]:
    """`prepared` holds what `build_shard` and `request_export` made, and each owner's `similarity`.

    For a warm start it also holds each owner's rows of the STATE_TABLES.
    """

    def __init__(self, plan: Plan, exchange: Exchange[Blocks], prepared: Blocks) -> None:
        self.plan, self.exchange, self.prepared = plan, exchange, prepared
        self.course = Course()

    def fit(self) -> Blocks:
        """Train, and give the rows that `export_factors` asked for, and the STATE_TABLES."""
        exchange = self.exchange
        start = Deferred("models.factors.owner.start_rows", (self.plan,))
        rows = exchange.keep(exchange.run(start, exchange.only(self.prepared, "request", "loyalty", *STATE_TABLES)))
        found = self._report(rows)
        self.plan = regularised(self.plan, found)

        is_warm, validating = self.plan.new_share is not None, self.plan.epochs is None
        validating &= found["held_out"] >= FEWEST_VALIDATED
        first = WARM_FROM_EPOCH if is_warm else 0
        if validating and not is_warm:
            rows, epochs = self._train_until_no_gain(rows)
        else:
            epochs = (self.plan.epochs or min(EPOCHS_WITHOUT_VALIDATION, self.plan.max_epochs)) - 1
            if is_warm:
                wanted = WARM_EPOCHS * (self.plan.new_share or 0)
                # On a large log the closing epoch alone takes in a few new pairs, unless they are to be validated on.
                epochs = min(epochs, round(wanted) if self.plan.is_thrifty and not validating else max(ceil(wanted), 1))
            for epoch in range(first, first + epochs):
                before, rows = rows, self._round(epoch, rows, with_held_out=not validating)
                exchange.release(before)
        final = self._round(first + epochs, rows, True, validating and is_warm, hand_to="export")
        exchange.release(rows)
        if "validated" in self.course.curve[-1]:
            self.course.validation = {name: self.course.curve[-1][name] for name in (*LEAST_GAIN, "validated")}
        names = ["partitions", "learning_rate", *self.plan.model.strengths]
        self.course.chosen = {name: getattr(self.plan, name) for name in names} | {"epochs": epochs + 1}
        return final

    def _train_until_no_gain(self, rows: Blocks) -> tuple[Blocks, int]:
        stopping = EarlyStopping(self.plan)
        best, best_epoch = rows, 0
        for epoch in range(self.plan.max_epochs):
            # A round validates the rows that it starts from, which have had `epoch` epochs.
            trained = self._round(epoch, rows, with_held_out=False, validating=True)
            figures = self.course.curve[-1]
            self.plan = strengthened(self.plan, figures["auc"])
            if stopping.prefers(epoch, figures):
                if best is not rows:
                    self.exchange.release(best)
                best, best_epoch = rows, epoch
                self.course.validation = {name: figures[name] for name in (*LEAST_GAIN, "validated")}
            else:
                self.exchange.release(rows)
            rows = trained
            if stopping.is_over(epoch):
                break
        # While the figures hold, the epoch after the last validated one is worth keeping too.
        if best_epoch == epoch and self.plan.is_thrifty and epoch + 1 < self.plan.max_epochs:
            best, rows, best_epoch = rows, best, epoch + 1
        self.exchange.release(rows)
        return best, best_epoch

    def _round(
        self, epoch: int, rows: Blocks, with_held_out: bool, validating: bool = False, hand_to: str = "request"
    ) -> Blocks:
        exchange, plan = self.exchange, self.plan
        # Averaging settles noise too, so more partitions need less decay.
        rate = plan.learning_rate * (DECAY ** (epoch / plan.partitions**0.4) if plan.loss == "softmax" else 1)
        # The closing epoch's steps shrink to nothing, which settles the noise of the earlier ones.
        rates = (rate, 0.0) if hand_to == "export" else (rate, rate)
        if hand_to == "export" and not self.course.curve:
            # In an only epoch, a new user who came last would learn nothing.
            rates = rate / 2, rate / 2
        train = Deferred("models.factors.partition.train_partition", (plan, epoch, rates, with_held_out, validating))
        merge = Deferred("models.factors.owner.merge_rows", (plan, with_held_out, hand_to))
        trained = exchange.run(train, exchange.only(self.prepared, "shard"), exchange.only(rows, "rows"))
        merged = exchange.keep(
            exchange.run(merge, trained, exchange.only(self.prepared, "request", "similarity", hand_to))
        )
        report = self._report(merged)
        if report["not_finite"] or not report["loss"] <= DIVERGED * report["loss_at_chance"]:
            raise TrainingError(
                f"Training diverged in epoch {epoch + 1}. Lower train.learning_rate, now {self.plan.learning_rate}."
            )
        figures = {"loss": report["loss"] / max(report["positives"], 1)}
        if report["validated"]:
            figures["validated"] = report["validated"]
            figures |= {name: report[name] / report["validated"] for name in LEAST_GAIN}
        self.course.curve.append({"epoch": epoch, **figures})
        text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if name != "validated")
        log.info("train: %s epoch %d: %s", "closing" if hand_to == "export" else "from", epoch, text)
        return merged

    def _report(self, blocks: Blocks) -> Counter[str]:
        """The tasks' figures, added up."""
        sums: Counter[str] = Counter()
        reports = self.exchange.collect(self.exchange.only(blocks, "report"))
        for report in sorted(reports, key=lambda block: block.sender):
            sums.update({name: value.item() for name, value in report.arrays.items()})
        return sums
