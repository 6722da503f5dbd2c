"""Where users' vectors start on a large log."""

from dataclasses import replace

import numpy as np
import pytest
from logs import Planted, planted

from benchmarks.memory_log import indexed, table
from sparkugc.engine.engine import Blocks
from sparkugc.engine.vectors import unit_length
from sparkugc.models.factors import seeding
from sparkugc.models.factors.equations import FACTOR_MODELS, Abcprec
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.trainer import train
from sparkugc.models.factors.training_set import TrainingSet

DATA = planted()
PLAN = Plan(Abcprec(Planted.TASTES), DATA.users, len(DATA.creator), len(DATA.user), 3, device="cpu")


def seeds(item=DATA.item, chosen=TrainingSet(validated_share=0), partitions=2, **columns):  # noqa: B008
    log = indexed(DATA.user, item, DATA.creator, DATA.users, partitions, **columns)
    found = table(seeding.seed_users(PLAN, chosen, log), "seeds")
    return found["seed"][np.argsort(found["user"])].astype(float)


def test_seeds_are_the_users_sums_of_the_leading_singular_vectors(monkeypatch):
    monkeypatch.setattr(seeding, "POWER_STEPS", 40)
    pairs = np.zeros((DATA.users, len(DATA.creator)))
    pairs[DATA.user, DATA.item] = 1
    pairs = pairs[:, pairs.any(axis=0)]
    of_users, of_items = ((count + 1 + count.mean()) ** -0.5 for count in (pairs.sum(axis=1), pairs.sum(axis=0)))
    leading = np.linalg.svd(pairs * of_users[:, None] * of_items)[2][: Planted.TASTES].T
    expected, found = seeding.SEED_NORM * unit_length(pairs * of_items @ leading), seeds()
    # They are equal up to a rotation.
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=0.02)


def test_no_seed_depends_on_a_later_pair_a_held_out_one_or_the_partitions():
    is_hidden = np.random.default_rng(0).random(len(DATA.item)) < 0.2
    others, age = np.where(is_hidden, (DATA.item + 1) % len(DATA.creator), DATA.item), np.where(is_hidden, 0.5, 9)
    found = [
        *(seeds(item, TrainingSet(), held_out=is_hidden) for item in (DATA.item, others)),
        *(seeds(item, TrainingSet(0, before=1), 5, age=age) for item in (DATA.item, others)),
    ]
    for each in found[1:]:
        np.testing.assert_array_equal(each, found[0])


def test_an_empty_sample_leaves_every_user_at_the_usual_start(monkeypatch):
    monkeypatch.setattr(seeding, "SAMPLED_PAIRS", 0)
    assert not seeds().any()


@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_a_large_log_has_learned_the_tastes_after_two_epochs_in_many_partitions(monkeypatch, name):
    monkeypatch.setattr("sparkugc.models.factors.plan.CHEAP_PAIRS", 0)
    plan = Plan(FACTOR_MODELS[name](16), DATA.users, len(DATA.creator), len(DATA.user), 8, device="cpu", epochs=2)
    fitted = train(
        plan, TrainingSet(), True, indexed(DATA.user, DATA.item, DATA.creator, DATA.users), Blocks(), Blocks()
    )
    users, items = table(fitted, "user_vectors"), table(fitted, "item_vectors")
    best = np.argsort(-(users["consumer_vector"].astype(float) @ items["vector"].T + items["bias"]))[:, :10]
    assert np.mean(best % Planted.TASTES == users["user"][:, None] % Planted.TASTES) > 0.9


@pytest.mark.parametrize(
    ("figures", "most", "epochs", "validated"),
    [
        ([0.1, 0.2, 0.19], 60, 4, 0.19),
        ([0.1, 0.105, 0.11, 0.1, 0.09, 0.08, 0.07], 60, 3, 0.11),
        ([0.1, 0.2], 2, 2, 0.2),
    ],
)
def test_a_large_log_goes_back_to_its_best_epoch_unless_one_gained_much(monkeypatch, figures, most, epochs, validated):
    scripted = (
        dict(zip(("validated", "ndcg@100", "auc"), 20_000 * np.array([1, each, 0.5]), strict=True)) for each in figures
    )
    monkeypatch.setattr("sparkugc.models.factors.plan.CHEAP_PAIRS", 0)
    monkeypatch.setattr("sparkugc.models.factors.partition.validate", lambda *given: next(scripted))
    log = indexed(DATA.user, DATA.item, DATA.creator, DATA.users)
    fitted = train(replace(PLAN, partitions=1, max_epochs=most), TrainingSet(), False, log, Blocks(), Blocks())
    assert fitted.figures["history"]["chosen"]["epochs"] == epochs
    assert fitted.figures["history"]["validation"]["ndcg@100"] == pytest.approx(validated)
