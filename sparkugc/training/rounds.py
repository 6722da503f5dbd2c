"""The rounds that make one model of many partitions, and when to stop them.

The same loop drives Spark stages, or runs in memory: inside the one task of a single partition,
or on a machine without Spark.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Generic, Protocol, TypeVar

from sparkugc.errors import TrainingError
from sparkugc.numeric.blocks import Block, Step
from sparkugc.progress import log
from sparkugc.training.plan import Plan
from sparkugc.training.regularisation import regularised, strengthened
from sparkugc.training.stopping import LEAST_GAIN, EarlyStopping

Blocks = TypeVar("Blocks")

# With fewer held-out pairs, validation is too noisy to stop on.
FEWEST_VALIDATED = 200
EPOCHS_WITHOUT_VALIDATION = 15
# The closing epoch takes smaller steps, which settles the noise of the earlier ones.
CLOSING_RATE = 0.5
# Under the softmax, Adagrad alone leaves the steps of rare rows too long to settle.
DECAY = 0.9
DIVERGED = 3


class Exchange(Protocol[Blocks]):
    """How blocks get from one step to the next."""

    def run(self, step: Step, *inputs: Blocks) -> Blocks: ...
    def keep(self, blocks: Blocks) -> Blocks: ...
    def release(self, blocks: Blocks) -> None: ...
    def only(self, blocks: Blocks, *kinds: str) -> Blocks: ...
    def collect(self, blocks: Blocks) -> list[Block]: ...


class InMemory:
    def run(self, step: Step, *inputs: list[Block]) -> list[Block]:
        blocks = [block for given in inputs for block in given]
        parts = sorted({block.to for block in blocks})
        return [made for part in parts for made in step(part, [b for b in blocks if b.to == part])]

    def keep(self, blocks: list[Block]) -> list[Block]:
        return blocks

    def release(self, blocks: list[Block]) -> None:
        blocks.clear()

    def only(self, blocks: list[Block], *kinds: str) -> list[Block]:
        return [block for block in blocks if block.kind in kinds]

    def collect(self, blocks: list[Block]) -> list[Block]:
        return blocks


@dataclass(frozen=True)
class Deferred:
    """A step named by its module, so that torch is imported by tasks and never by the driver."""

    name: str
    arguments: tuple[Any, ...]

    def __call__(self, part: int, inbox: Iterable[Block]) -> Iterable[Block]:
        module, _, function = self.name.rpartition(".")
        step: Callable[..., Iterable[Block]] = getattr(import_module(f"sparkugc.training.{module}"), function)
        return step(*self.arguments, part, inbox)


@dataclass
class Course:
    """What a training did: the settings that it chose, and each epoch's figures."""

    chosen: dict[str, float] = field(default_factory=dict)
    validation: dict[str, float] = field(default_factory=dict)
    curve: list[dict[str, float]] = field(default_factory=list)


class Training(Generic[Blocks]):
    """`prepared` holds what `build_shard` and `request_export` made, and each owner's `similarity`."""

    def __init__(self, plan: Plan, exchange: Exchange[Blocks], prepared: Blocks) -> None:
        self.plan, self.exchange, self.prepared = plan, exchange, prepared
        self.course = Course()

    def fit(self) -> Blocks:
        """Train, and give the rows that `export_factors` asked for."""
        exchange = self.exchange
        start = Deferred("owner.start_rows", (self.plan,))
        rows = exchange.keep(exchange.run(start, exchange.only(self.prepared, "request", "loyalty")))
        found = self._report(rows)
        self.plan = regularised(self.plan, found)

        if self.plan.epochs is None and found["held_out"] >= FEWEST_VALIDATED:
            rows, epochs = self._train_until_no_gain(rows)
        else:
            epochs = (self.plan.epochs or min(EPOCHS_WITHOUT_VALIDATION, self.plan.max_epochs)) - 1
            for epoch in range(epochs):
                before, rows = rows, self._round(self.plan, epoch, rows, with_held_out=True)
                exchange.release(before)
        closing = replace(self.plan, learning_rate=self.plan.learning_rate * CLOSING_RATE)
        final = self._round(closing, epochs, rows, with_held_out=True, hand_to="export")
        exchange.release(rows)
        names = ["partitions", "learning_rate", *self.plan.model.strengths]
        self.course.chosen = {name: getattr(self.plan, name) for name in names} | {"epochs": epochs + 1}
        return final

    def _train_until_no_gain(self, rows: Blocks) -> tuple[Blocks, int]:
        stopping = EarlyStopping(self.plan)
        best, best_epoch = rows, 0
        for epoch in range(self.plan.max_epochs):
            # A round validates the rows that it starts from, which have had `epoch` epochs.
            trained = self._round(self.plan, epoch, rows, with_held_out=False)
            figures = self.course.curve[-1]
            self.plan = strengthened(self.plan, self.course.curve[0]["auc"], figures["auc"])
            if stopping.prefers(epoch, figures):
                if best is not rows:
                    self.exchange.release(best)
                best, best_epoch = rows, epoch
                self.course.validation = {name: figures[name] for name in LEAST_GAIN}
            else:
                self.exchange.release(rows)
            rows = trained
            if stopping.is_over(epoch):
                break
        self.exchange.release(rows)
        return best, best_epoch

    def _round(self, plan: Plan, epoch: int, rows: Blocks, with_held_out: bool, hand_to: str = "request") -> Blocks:
        exchange = self.exchange
        if plan.loss == "softmax":
            # Averaging settles noise too, so more partitions need less decay.
            plan = replace(plan, learning_rate=plan.learning_rate * DECAY ** (epoch / plan.partitions**0.75))
        train = Deferred("partition.train_partition", (plan, epoch, with_held_out))
        # The bridge keeps the full learning rate, since the decay depends on the partitions.
        merge = Deferred("owner.merge_rows", (self.plan, with_held_out, hand_to))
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
