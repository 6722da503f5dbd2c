"""The trainer on arrays, without Spark. With a GPU, the tests that take a device also run on it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from logs import Planted, planted

from benchmarks.memory_log import fit_arrays
from sparkugc.engine.blocks import of_kind
from sparkugc.engine.devices import choose_device
from sparkugc.errors import TrainingError
from sparkugc.models.factors import bridge, losses, optimizers, sampling
from sparkugc.models.factors.equations import FACTOR_MODELS
from sparkugc.models.factors.learner import Learner
from sparkugc.models.factors.owner import start_rows
from sparkugc.models.factors.plan import Plan
from sparkugc.models.factors.rows import HeldRows
from sparkugc.models.factors.sampling import Sampler
from sparkugc.models.factors.shard import build_shard
from sparkugc.models.factors.stopping import EarlyStopping

# As in a Spark task. On a busy machine, threads that wait for each other make tiny steps crawl.
torch.set_num_threads(1)
no_gpu = not torch.cuda.is_available()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(no_gpu, reason="needs a GPU"))]


def fit(data, name="abcprec", partitions=1, sim=None, held_out=None, dimensions=16, **settings):
    plan = Plan(FACTOR_MODELS[name](dimensions), data.users, len(data.creator), len(data.user), partitions)
    sim = np.zeros(data.users, np.float32) if sim is None else sim
    held_out = np.zeros(len(data.user), bool) if held_out is None else held_out
    return fit_arrays(replace(plan, **{"device": "cpu", **settings}), data.user, data.item, data.creator, sim, held_out)


def scores(factors):
    return factors["consumer_vector"] @ factors["vector"].T + factors["bias"]


def share_in_taste(data, factors):
    unseen = scores(factors)
    unseen[data.user, data.item] = -np.inf
    best = np.argsort(-unseen, axis=1)[:, :10]
    return np.mean(best % Planted.TASTES == np.arange(data.users)[:, None] % Planted.TASTES)


def written_score(name, t, u, i, p):
    """docs/methods.md's table of models. `p` is the item's creator, and a missing one's rows are zero."""

    def with_creator(c, v):
        return t["b"][i, 0] + c @ t["g"][i] + c @ v

    def matrix(name):
        return t[name][0].view(3, 3) / 3**0.5

    equations = {
        "bpr": lambda: t["b"][i, 0] + t["c"][u] @ t["g"][i],
        "vista": lambda: t["c"][u] @ t["g"][i] + t["f"][u] @ t["f"][p],
        "fm": lambda: with_creator(t["c"][u], t["v"][p]) + t["b_p"][p, 0] + t["g"][i] @ t["v"][p] / 3**0.5,
        "cprec": lambda: with_creator((torch.eye(3) + matrix("w_c")) @ t["x"][u], matrix("w_p") @ t["x"][p]),
        "nbcprec": lambda: with_creator(t["c"][u], t["v"][p]),
        "abcprec": lambda: with_creator(t["c"][u], t["v"][p]),
    }
    return equations[name]()


def cells_of(batch):
    """Each cell's user, item, and weight as a negative."""
    user, item, weight = np.broadcast_arrays(batch.users[:, :, None], batch.items[:, None], batch.weights[:, None])
    weight = weight.copy()
    weight.flat[batch.consumed] = 0
    return user, item, weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("loss", "negatives"), [("softmax", 6), ("bpr", 6), ("softmax", 1), ("bpr", 1)])
@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_gradients_agree_with_the_written_loss(name, loss, negatives, device, monkeypatch):
    rng = np.random.default_rng(1)
    users, items = 6, 9
    user, item = np.nonzero((rng.random((users, items)) < 0.3) | np.eye(users, items, dtype=bool))
    creator = np.array([0, 1, 2, 3, 4, 5, 0, 0, -1])
    plan = Plan(
        FACTOR_MODELS[name](3), users, items, len(user), 1, loss=loss, negatives=negatives, l2=0.2, creator_l2=0.7
    )
    with_common = np.append(item, np.arange(items))
    rows = {"user": np.append(user, np.full(items, -1)), "item": with_common, "creator": creator[with_common]}
    blocks = list(
        build_shard(plan, 0, rows | {"held_out": np.zeros(len(with_common), bool), "weight": np.ones(len(with_common))})
    )
    held = HeldRows(plan, blocks[0], of_kind(start_rows(plan, 0, blocks), "rows"), choose_device(device))
    for values in held.values.values():
        values[:-1] = torch.from_numpy(rng.standard_normal(values[:-1].shape))
    strength = rng.uniform(0.5, 3, (users, items)).astype(np.float32)
    # Groups of about six positives, so that a batch has several.
    monkeypatch.setattr(sampling, "FEWEST_DRAWN", 3)
    sampler = Sampler(plan, user, item, strength[user, item], users, np.ones(items), np.arange(1, items + 1))
    batch = next(sampler.epoch(rng))
    assert len(batch.users) > 1

    found_loss, gradients = Learner(plan, held).gradients(batch)

    t = {table: values.cpu().double().requires_grad_() for table, values in held.values.items()}

    def penalty(side, row):
        chosen = [name for name, table in held.tables.items() if table.side == side and table.penalised]
        return plan.penalty(side) * sum(t[name][row].square().sum() for name in chosen)

    data_term = l2_term = 0
    cell_user, cell_item, cell_weight = cells_of(batch)
    for cell in zip(*np.unravel_index(batch.positives, cell_user.shape), strict=True):
        u, i = cell_user[cell], cell_item[cell]
        rivals = list(zip(cell_item[cell[:2]], cell_weight[cell[:2]].tolist(), strict=True))
        assert all(weight == 0 for j, weight in rivals if j in item[user == u])
        x = {j: written_score(name, t, u, j, creator[j]) for j in range(items)}
        if loss == "bpr":
            data_term += strength[u, i].item() * sum(
                -weight * torch.log(torch.sigmoid(x[i] - x[j])) for j, weight in rivals
            )
        else:
            data_term -= strength[u, i].item() * torch.log(
                x[i].exp() / (x[i].exp() + losses.RIVALS * sum(w * x[j].exp() for j, w in rivals))
            )
        l2_term += penalty("consumer", u) + plan.model.query_reads_creator_row * penalty("creator", u)
        l2_term += sum(
            weight * (penalty("item", j) + penalty("creator", creator[j])) for j, weight in [(i, 1), *rivals]
        )
    (data_term + l2_term).backward()

    assert found_loss.item() == pytest.approx(data_term.item(), rel=1e-4)
    for table, found in gradients.items():
        touched, gradient = found.rows, found.whole(held.values[table])
        dense = torch.zeros_like(t[table]).index_add_(0, touched.cpu(), gradient.cpu().double())
        torch.testing.assert_close(dense[:-1], t[table].grad[:-1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("negatives", [1, 16, 128])
def test_an_epoch_shows_each_pair_once_and_negatives_are_uniform_over_unconsumed_items(negatives):
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((40, 24)) < np.linspace(0.05, 0.7, 24))
    plan = Plan(FACTOR_MODELS["abcprec"](2), 40, 24, len(user), 1, negatives=negatives)
    sampler = Sampler(plan, user, item, np.ones(len(user)), 40, np.ones(24), np.arange(1, 25))
    pushes = np.zeros((40, 24))
    for _ in range(600):
        shown = []
        for batch in sampler.epoch(rng):
            cell_user, cell_item, weight = cells_of(batch)
            shown += zip(cell_user.flat[batch.positives], cell_item.flat[batch.positives], strict=True)
            np.add.at(pushes, (cell_user, cell_item), weight)
        assert sorted(shown) == list(zip(user, item, strict=True))
    assert not pushes[user, item].any()
    pushes[user, item] = np.nan
    relative = pushes / np.nanmean(pushes, axis=1, keepdims=True)
    assert np.nanmean(relative, axis=0) == pytest.approx(1, abs=0.15)


def test_a_bots_long_history_is_masked_like_a_short_one():
    rng, items = np.random.default_rng(0), 40_000
    consumed = rng.random((20, items)) < np.where(np.arange(20) == 3, 0.5, 0.002)[:, None]
    plan = Plan(FACTOR_MODELS["bpr"](2), 20, items, consumed.sum(), 1, negatives=64)
    sampler = Sampler(plan, *np.nonzero(consumed), np.ones(consumed.sum()), 20, np.ones(items), np.ones(items))
    for batch in sampler.epoch(rng):
        user, item, weight = cells_of(batch)
        np.testing.assert_array_equal(weight == 0, consumed[user, item])


def test_the_bridge_step_is_gradient_descent_on_its_penalty():
    torch.manual_seed(0)
    c, v = torch.randn(2, 5, 3, dtype=torch.float64)
    strength, c_step, v_step = torch.rand(3, 5, 1, dtype=torch.float64)
    slow_c, slow_v, steps = c.clone().requires_grad_(), v.clone().requires_grad_(), 2000
    for _ in range(steps):
        to_c, to_v = torch.autograd.grad((strength * (slow_c - slow_v).square()).sum(), [slow_c, slow_v])
        slow_c, slow_v = slow_c - c_step / steps * to_c, slow_v - v_step / steps * to_v
    bridge.descend(c, v, strength, c_step, v_step)
    torch.testing.assert_close([c, v], [slow_c, slow_v], atol=1e-3, rtol=0)


def test_the_bridge_joins_high_sim_users_alone_and_as_strongly_at_8_partitions_as_at_1():
    data = planted()
    sim = (np.arange(data.users) // Planted.TASTES % 2).astype(np.float32)

    def gaps(partitions, strength, epochs=12):
        factors, _ = fit(data, partitions=partitions, sim=sim, bridge=strength, creator_l2=0.05, epochs=epochs)
        gap = np.linalg.norm(factors["consumer_vector"] - factors["creator_vector"], axis=1)
        return np.array([gap[sim == 1].mean(), gap[sim == 0].mean()])

    kept = {}
    for partitions in (1, 8):
        without = gaps(partitions, 0)
        weak, strong = (gaps(partitions, strength) / without for strength in (1, 30))
        assert strong[0] < 0.15 < weak[0] < 0.8
        # Users without sim feel the bridge only through the other users' vectors, from the second epoch on.
        assert gaps(partitions, 30, epochs=1)[1] == gaps(partitions, 0, epochs=1)[1]
        assert min(weak[1], strong[1]) > 0.8
        kept[partitions] = [weak[0], strong[0]]
    assert kept[8] == pytest.approx(kept[1], abs=0.07)


def test_adagrad_in_one_pass_is_its_step():
    torch.manual_seed(0)
    adagrad, table, memories = optimizers.Adagrad(0.1), torch.randn(50, 9), torch.rand(50, 1)
    gradient = optimizers.Gradient(torch.randperm(50)[:20], torch.randn(20, 9), torch.rand(20))
    stepped = table.clone(), memories.clone()
    optimizers.Optimizer.apply(adagrad, *stepped, gradient)
    adagrad.apply(table, memories, gradient)
    torch.testing.assert_close((table, memories), stepped)


def test_lazy_adam_matches_torch_on_rows_that_every_step_touches():
    torch.manual_seed(0)
    ours, memory = torch.randn(4, 3), torch.zeros(4, 7)
    theirs = ours.clone().requires_grad_()
    reference = torch.optim.Adam([theirs], lr=0.01)
    for _ in range(20):
        theirs.grad = torch.randn(4, 3)
        ours += optimizers.Adam(0.01).step(theirs.grad.clone(), memory)
        reference.step()
    torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("partitions", [1, 4])
@pytest.mark.parametrize("name", FACTOR_MODELS)
def test_every_model_finds_planted_tastes_and_repeats_itself(name, partitions, device):
    data = planted()
    first, second = (fit(data, name, partitions, device=device, epochs=8)[0] for _ in range(2))
    assert share_in_taste(data, first) > 0.9
    np.testing.assert_array_equal(scores(first), scores(second))


@pytest.mark.parametrize("device", DEVICES)
def test_the_papers_recipe_finds_planted_tastes(device):
    data = planted()
    recipe = {"loss": "bpr", "negatives": 1, "optimizer": "adam", "sampling": "users", "learning_rate": 0.01}
    factors, _ = fit(data, partitions=2, device=device, l2=0.01, epochs=12, **recipe)
    assert share_in_taste(data, factors) > 0.9


@pytest.mark.skipif(no_gpu, reason="needs a GPU")
def test_cuda_and_the_cpu_fit_the_same_model():
    on_cpu, on_gpu = (scores(fit(planted(), partitions=2, device=device, epochs=3)[0]) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.02)


def test_training_stops_early_and_then_learns_the_held_out_pairs():
    data = planted()
    held_out = np.random.default_rng(0).random(len(data.user)) < 0.1
    factors, history = fit(data, partitions=2, held_out=held_out, l2=0.09)
    assert len(history.curve) < 40
    assert history.validation["ndcg@100"] >= 0.94 * max(point.get("ndcg@100", 0) for point in history.curve)

    blind = replace(data, user=data.user[~held_out], item=data.item[~held_out])
    without, _ = fit(blind, partitions=2, l2=0.09, epochs=int(history.chosen["epochs"]))

    def lead(model):
        return (scores(model) - scores(model).mean(axis=1, keepdims=True))[
            data.user[held_out], data.item[held_out]
        ].mean()

    assert lead(factors) > lead(without) + 0.03


@pytest.mark.parametrize(
    ("pairs", "stopping", "last"), [(10**7, "thrifty", 4), (10**7, "patient", 8), (10**5, "thrifty", 8)]
)
def test_only_a_thrifty_training_on_a_large_log_stops_at_small_gains_and_not_at_a_slow_start(pairs, stopping, last):
    watch = EarlyStopping(Plan(FACTOR_MODELS["bpr"](2), 10, 10, pairs, 1, stopping=stopping))
    for epoch, figure in enumerate(0.01 * np.cumprod([1, 1.02, 2, 1.3, 1.05, 1.05, 1.05, *[1] * 10])):
        watch.prefers(epoch, {"ndcg@100": figure, "auc": 0.9, "validated": 20_000})
        if watch.is_over(epoch):
            break
    assert epoch == last


def test_validation_of_pure_noise_is_at_chance():
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((300, 300)) < 0.1)
    noise = Planted(user, item, np.full(300, -1), 300)
    _, history = fit(noise, partitions=3, held_out=rng.random(len(user)) < 0.2)
    assert history.validation["auc"] == pytest.approx(0.5, abs=0.03)


def test_creators_are_regularised_less_where_users_follow_them():
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(100), 10)
    item = np.repeat(rng.integers(100, size=100), 10) * 10 + np.tile(np.arange(10), 100)
    followed = Planted(user, item, np.arange(1000) // 10, 100)
    ignored = replace(followed, creator=rng.permutation(followed.creator))
    assert fit(followed, epochs=1)[1].chosen["creator_l2"] < 0.01
    assert fit(ignored, epochs=1)[1].chosen["creator_l2"] > 0.1


@pytest.mark.parametrize("rate", [30, 1e30])
def test_a_diverging_learning_rate_fails(rate):
    with pytest.raises(TrainingError, match=r"train\.learning_rate"):
        fit(planted(), learning_rate=rate)


@pytest.mark.parametrize(("loss", "negatives"), [("softmax", 512), ("bpr", 1)])
@pytest.mark.parametrize("partitions", [1, 16])
def test_ten_users_of_whom_one_consumed_everything_get_finite_scores(partitions, loss, negatives):
    user, item = np.nonzero(np.tri(10))
    data = Planted(user, item, np.arange(10)[::-1], 10)
    factors, history = fit(data, partitions=partitions, dimensions=64, loss=loss, negatives=negatives, epochs=4)
    assert np.isfinite(scores(factors)).all()
    assert all(math.isfinite(point["loss"]) for point in history.curve)
