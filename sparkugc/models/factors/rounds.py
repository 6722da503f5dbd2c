"""The rounds that make one model of many partitions, and when to stop them."""

__lazy_modules__ = [
    "sparkugc.models.factors.export",
    "sparkugc.models.factors.owner",
    "sparkugc.models.factors.partition",
]

from collections.abc import Iterable
from functools import partial
from math import ceil
from typing import Any

from sparkugc.engine.blocks import Block
from sparkugc.engine.engine import Blocks, Engine
from sparkugc.errors import TrainingError
from sparkugc.models.base import TrainingHistory
from sparkugc.models.factors.export import export_tables
from sparkugc.models.factors.owner import merge_rows, start_rows
from sparkugc.models.factors.partition import train_partition
from sparkugc.models.factors.plan import Plan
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
                rows = self._round(epoch, rows, with_held_out=not validating)
        final = self._round(first + epochs, rows, True, validating and is_warm, hand_to="export")
        if "validated" in self.history.curve[-1]:
            self.history.validation = {name: self.history.curve[-1][name] for name in (*LEAST_GAIN, "validated")}
        names = ["partitions", "learning_rate", *self.plan.model.strengths]
        self.history.chosen = {name: getattr(self.plan, name) for name in names} | {"epochs": epochs + 1}
        export = partial(_export, self.plan, self._with_vectors)
        return engine.keep("tables", engine.run(export, self._log_partitions, final, self.prepared.only("layout")))

    def _train_until_no_gain(self, rows: Blocks) -> tuple[Blocks, int]:
        """A large log's few epochs are too few to overfit, so it never goes back, and is spared a copy of its rows."""
        stopping, may_go_back = EarlyStopping(self.plan), not self.plan.is_thrifty
        best, best_epoch = rows, 0
        for epoch in range(self.plan.max_epochs - (not may_go_back)):
            # A round validates the rows that it starts from, which have had `epoch` epochs.
            trained = self._round(epoch, rows, with_held_out=False, validating=True, keeps_rows=may_go_back)
            figures = self.history.curve[-1]
            self.plan = strengthened(self.plan, figures["auc"])
            if is_preferred := stopping.prefers(epoch, figures) or not may_go_back:
                self.history.validation = {name: figures[name] for name in (*LEAST_GAIN, "validated")}
            if not may_go_back:
                best, best_epoch = trained, epoch + 1
            elif not is_preferred:
                self.engine.release(rows)
            elif best is not rows:
                self.engine.release(best)
                best, best_epoch = rows, epoch
            rows = trained
            if stopping.is_over(epoch):
                break
        if may_go_back:
            self.engine.release(rows)
        return best, best_epoch

    def _round(
        self, epoch: int, rows: Blocks, with_held_out: bool, validating: bool = False, hand_to: str = "request",
        keeps_rows: bool = False,
    ) -> Blocks:  # fmt: skip
        """Each half is kept, so that no more than two copies of the rows lie on disk at a time."""
        engine, plan = self.engine, self.plan
        # Averaging settles noise too, so more partitions need less decay.
        rate = plan.learning_rate * (DECAY ** (epoch / plan.partitions**0.4) if plan.loss == "softmax" else 1)
        # The closing epoch's steps shrink to nothing, which settles the noise of the earlier ones.
        rates = (rate, 0.0) if hand_to == "export" else (rate, rate)
        if hand_to == "export" and not self.history.curve:
            # In an only epoch, a new user who came last would learn nothing.
            rates = rate / 2, rate / 2
        train = partial(_train, plan, epoch, rates, with_held_out, validating)
        name = "closing" if hand_to == "export" else f"epoch_{epoch}"
        trained = engine.keep(f"{name}_trained", engine.run(train, plan.partitions, self.prepared.only("shard"), rows))
        if not keeps_rows:
            engine.release(rows)
        merge = partial(_merge, plan, with_held_out, hand_to)
        requests = self.prepared.only("request", "similarity", hand_to)
        merged = engine.keep(name, engine.run(merge, plan.partitions, trained, requests))
        engine.release(trained)
        report = trained.totals("partition")
        report.update(merged.totals("owner"))
        if report["not_finite"] or not report["loss"] <= DIVERGED * report["loss_at_chance"]:
            raise TrainingError(
                f"Training diverged in epoch {epoch + 1}. Lower train.learning_rate, now {self.plan.learning_rate}."
            )
        figures = {"loss": report["loss"] / max(report["positives"], 1)}
        if report["validated"]:
            figures["validated"] = report["validated"]
            figures |= {name: report[name] / report["validated"] for name in LEAST_GAIN}
        self.history.curve.append({"epoch": epoch, **figures})
        text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if name != "validated")
        log.debug("train: %s epoch %d: %s", "closing" if hand_to == "export" else "from", epoch, text)
        return merged


# These modules import torch, which the driver must not. It sends these functions by name, and only a task calls them.
def _start(*given: Any) -> Iterable[Block]:
    return start_rows(*given)


def _train(*given: Any) -> Iterable[Block]:
    return train_partition(*given)


def _merge(*given: Any) -> Iterable[Block]:
    return merge_rows(*given)


def _export(*given: Any) -> Iterable[Block]:
    return export_tables(*given)
