"""The rounds that make one model of many partitions, and when to stop them."""

__lazy_modules__ = [
    "sparkugc.models.factors.export",
    "sparkugc.models.factors.owner",
    "sparkugc.models.factors.partition",
]

from collections.abc import Iterable
from functools import partial
from math import ceil
from typing import Any, NamedTuple

from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Blocks, Engine
from sparkugc.errors import TrainingError
from sparkugc.models.factors.export import export_tables
from sparkugc.models.factors.owner import merge_rows, start_rows
from sparkugc.models.factors.partition import train_partition
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.regularisation import regularised, strengthened
from sparkugc.models.factors.stopping import FEWEST_VALIDATED, LEAST_GAIN, EarlyStopping
from sparkugc.models.history import TrainingHistory
from sparkugc.progress import log

EPOCHS_WITHOUT_VALIDATION = 15
# Under the softmax, Adagrad alone leaves the steps of rare rows too long to settle.
DECAY = 0.9
DIVERGED = 3
# A warm start takes up the learning rate at this epoch of a cold one, and trains this many epochs if every pair is new.
WARM_FROM_EPOCH = 6
WARM_EPOCHS = 10


class Round(NamedTuple):
    epoch: int
    with_held_out: bool = False
    # Of the rows that it starts from, which have had `epoch` epochs.
    is_validating: bool = False
    is_closing: bool = False

    @property
    def name(self) -> str:
        return "closing" if self.is_closing else f"epoch_{self.epoch}"


class Training:
    """`prepared` holds the shards, each owner's requests and `similarity`, and the `layout` of the log's partitions."""

    def __init__(self, plan: Plan, engine: Engine, prepared: Blocks, log_partitions: int, with_vectors: bool) -> None:
        self.plan, self.engine, self.prepared = plan, engine, prepared
        self.history, self._log_partitions, self._with_vectors = TrainingHistory(), log_partitions, with_vectors

    def fit(self, state: Blocks) -> Blocks:
        """Gives the model's tables. For a warm start, `state` holds each owner's rows of an earlier one's."""
        engine = self.engine
        rows = engine.keep(
            "start", engine.run(partial(_start, self.plan), self.plan.partitions, self.prepared.only("request"), state)
        )
        found = self.prepared.totals("shard")
        found.update(rows.totals("owner"))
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
                rows = self._round(Round(epoch, with_held_out=not validating), rows)
        final = self._round(Round(first + epochs, True, validating and is_warm, is_closing=True), rows)
        if "validated" in self.history.curve[-1]:
            self.history.validation = {name: self.history.curve[-1][name] for name in (*LEAST_GAIN, "validated")}
        names = ["partitions", "learning_rate", *self.plan.model.strengths]
        self.history.chosen = {name: getattr(self.plan, name) for name in names} | {"epochs": epochs + 1}
        export = partial(_export, self.plan, self._with_vectors)
        return engine.keep("tables", engine.run(export, self._log_partitions, final, self.prepared.only("layout")))

    def _train_until_no_gain(self, rows: Blocks) -> tuple[Blocks, int]:
        stopping, best, best_epoch = EarlyStopping(self.plan), rows, 0
        for epoch in range(self.plan.max_epochs):
            trained = self._train_half(this := Round(epoch, is_validating=True), rows)
            figures = self.history.curve[-1]
            self.plan = strengthened(self.plan, figures["auc"])
            if stopping.prefers(epoch, figures) or best is rows:
                if best is not rows:
                    self.engine.release(best)
                best, best_epoch = rows, epoch
                self.history.validation = {name: figures[name] for name in (*LEAST_GAIN, "validated")}
            else:
                self.engine.release(rows)
            if takes_next := stopping.trusts_next(epoch) and epoch + 1 < self.plan.max_epochs:
                self.engine.release(best)
            rows = self._merge_half(this, trained)
            if takes_next:
                best, best_epoch = rows, epoch + 1
            if stopping.is_over(epoch):
                break
        if best is not rows:
            self.engine.release(rows)
        return best, best_epoch

    def _round(self, this: Round, rows: Blocks) -> Blocks:
        """Each half is kept, so that no more than two copies of the rows lie on disk at a time."""
        trained = self._train_half(this, rows)
        self.engine.release(rows)
        return self._merge_half(this, trained)

    def _train_half(self, this: Round, rows: Blocks) -> Blocks:
        engine, plan = self.engine, self.plan
        # Averaging settles noise too, so more partitions need less decay.
        rate = plan.learning_rate * (DECAY ** (this.epoch / plan.partitions**0.4) if plan.loss == "softmax" else 1)
        # The closing epoch's steps shrink to nothing, which settles the noise of the earlier ones.
        rates = (rate, 0.0) if this.is_closing else (rate, rate)
        if this.is_closing and not self.history.curve:
            # In an only epoch, a new user who came last would learn nothing.
            rates = rate / 2, rate / 2
        train = partial(_train, plan, this.epoch, rates, this.with_held_out, this.is_validating)
        trained = engine.run(train, plan.partitions, self.prepared.only("shard"), rows)
        report = (trained := engine.keep(f"{this.name}_trained", trained)).totals("partition")
        if not report["loss"] <= DIVERGED * report["loss_at_chance"]:
            raise self._diverged(this)
        figures = {"loss": report["loss"] / max(report["positives"], 1)}
        if report["validated"]:
            figures["validated"] = report["validated"]
            figures |= {name: report[name] / report["validated"] for name in LEAST_GAIN}
        self.history.curve.append({"epoch": this.epoch, **figures})
        log.debug("train: %s: %s", this.name, figures)
        return trained

    def _merge_half(self, this: Round, trained: Blocks) -> Blocks:
        hand_to = "export" if this.is_closing else "request"
        merge, requests = partial(_merge, self.plan, this.with_held_out, hand_to), ("request", "similarity", hand_to)
        merged = self.engine.run(merge, self.plan.partitions, trained, self.prepared.only(*requests))
        merged = self.engine.keep(this.name, merged)
        self.engine.release(trained)
        if merged.totals("owner")["not_finite"]:
            raise self._diverged(this)
        return merged

    def _diverged(self, this: Round) -> TrainingError:
        return TrainingError(
            f"Training diverged in epoch {this.epoch + 1}. Lower train.learning_rate, now {self.plan.learning_rate}."
        )


# These modules import torch, which the driver must not. It sends these functions by name, and only a task calls them.
def _start(*given: Any) -> Iterable[Block]:
    return start_rows(*given)


def _train(*given: Any) -> Iterable[Block]:
    return train_partition(*given)


def _merge(*given: Any) -> Iterable[Block]:
    return merge_rows(*given)


def _export(*given: Any) -> Iterable[Block]:
    return export_tables(*given)
