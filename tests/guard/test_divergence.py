import math

import pytest
import torch
from torch import nn

import surefoot
from loops import Loop, assert_same, batches, data, dev_loss, network
from surefoot.guard.snapshots import InMemory, OnDisk

STEPS = 500


def warm_up_and_decay(step):
    return min((step + 1) / 50, (STEPS - step) / (STEPS - 50))


def run(loop, at=None, do=None):
    for step, batch in enumerate(batches(data(32 * STEPS))):
        if step == at:
            with torch.no_grad():
                do(loop.model)
        loop.step(*batch)
    return dev_loss(loop.model)


@pytest.fixture(scope="module")
def healthy():
    return run(Loop(schedule=warm_up_and_decay))


def test_a_lone_spike_is_skipped_and_leaves_no_trace():
    loop = Loop(network(nn.BatchNorm1d(32)), schedule=warm_up_and_decay)
    loop.train(60)
    before, (x, y, fault) = loop.state(), data(32)
    outcome = loop.step(None, (x, 30 * y, fault))
    assert not outcome.applied and outcome.loss > 100
    assert_same(loop.state(), before)
    assert all(outcome.applied for outcome in loop.train(40))
    assert loop.codes() == ["spike"]


@pytest.mark.parametrize("harder", [2, 20])
def test_data_that_becomes_harder_is_no_reason_to_roll_back(harder):
    loop = Loop()
    loop.train(150)
    x, y, fault = data(32 * 100, seed=5)
    outcomes = [loop.step(*b) for b in batches((x, y + harder * torch.randn_like(y), fault))]
    assert sum(not outcome.applied for outcome in outcomes) <= 2
    assert set(loop.codes()) <= {"spike", "harder-data"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: model[0].weight[0].fill_(math.nan),
        lambda model: model[2].weight.mul_(1e25),
        lambda model: model[0].weight.mul_(40),
        lambda model: model[0].weight.neg_(),
    ],
)
def test_damaged_weights_are_rolled_back_and_no_data_is_blamed(healthy, damage):
    loop = Loop(schedule=warm_up_and_decay)
    assert run(loop, 230, damage) < 1.05 * healthy
    assert (loop.codes().count("diverged"), loop.guard.quarantined) == (1, {})


@pytest.mark.parametrize(("kind", "lr", "too_high"), [("SGD", 0.1, 3), ("AdamW", 0.01, 3)])
def test_a_rate_that_diverges_after_warm_up_ends_near_the_healthy_run(kind, lr, too_high):
    options = {"kind": getattr(torch.optim, kind), "schedule": warm_up_and_decay}
    loop = Loop(lr=too_high, **options)
    assert run(loop) < 1.05 * run(Loop(lr=lr, **options))
    assert "diverged" in loop.codes() and not loop.guard.quarantined


def test_a_rollback_restores_the_optimizer_and_the_buffers():
    loop = Loop(network(nn.BatchNorm1d(32)))
    loop.train(8)
    states = []
    loop.optimizer.register_step_pre_hook(lambda *_: states.append(loop.state()))
    loop.train(4)
    loop.model[0].bias.data.fill_(math.inf)
    assert not loop.guard.verify() and loop.guard.verify()
    assert_same(loop.state(), states[loop.events[0]["back_to"] - 9])


@pytest.mark.parametrize("owner", ["guard", "host multiplies", "host overwrites", "nobody"])
def test_a_lowered_rate_survives_any_scheduler_and_a_resume(owner):
    model, rates = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    guard = surefoot.Guard(model, optimizer, scheduler=scheduler if owner == "guard" else None)
    for step, (_, batch) in enumerate(batches(data(32 * 30))):
        if step == 10:
            model[0].bias.data.fill_(math.nan)
        if step == 20:
            guard.load_state_dict(guard.state_dict())
        guard.step(batch, Loop(model).loss_fn)
        if owner == "host multiplies":
            scheduler.step()
        if owner == "host overwrites":
            optimizer.param_groups[0]["lr"] = 0.1 * 0.99 ** (step + 1)
    decay = 1 if owner == "nobody" else 0.99
    assert rates == pytest.approx([0.1 * decay**n / (1 / 0.9 if n >= 10 else 1) for n in range(30)])


def test_a_frozen_layer_stays_put_and_an_unfrozen_one_can_be_mended():
    loop = Loop()
    loop.model[2].requires_grad_(False)
    loop.train(30)
    loop.model[0].requires_grad_(False)
    loop.model[2].requires_grad_(True)
    frozen = loop.model[0].weight.clone()
    loop.train(2)
    loop.model[2].weight.data.fill_(math.nan)
    assert all(outcome.applied for outcome in loop.train(5))
    assert torch.equal(loop.model[0].weight, frozen) and loop.codes() == ["diverged"]


def test_damage_early_in_a_warm_up_does_not_end_the_warm_up(healthy):
    loop = Loop(schedule=warm_up_and_decay)
    assert run(loop, 8, lambda model: model[0].bias.fill_(math.nan)) < 1.05 * healthy


def test_rollbacks_are_bounded_and_leave_good_weights():
    loop = Loop(max_rollbacks=2)
    loop.train(10)
    loop.optimizer.register_step_post_hook(lambda *_: loop.model[0].bias.data.fill_(math.nan))
    with pytest.raises(surefoot.GaveUp, match=r"0\.bias are not finite. 2 rollbacks"):
        loop.train(10)
    assert math.isfinite(dev_loss(loop.model)) and not loop.guard.quarantined


def test_weights_that_were_never_good_are_named():
    loop = Loop()
    loop.model[2].weight.data[0, 0] = math.nan
    with pytest.raises(surefoot.GaveUp, match=r"2\.weight are not finite, and there is no good"):
        loop.train(1)


@pytest.mark.parametrize("store", [InMemory, OnDisk])
def test_snapshots_give_back_every_kind_of_tensor(store):
    tensors = [torch.rand(3, 4).T, torch.tensor(5), torch.rand(0), torch.rand(7).bfloat16()]
    snapshots, copies = store(), [torch.zeros_like(tensor) for tensor in tensors]
    snapshots.write(0, copies[:1])
    snapshots.write(0, tensors)
    snapshots.read(0, copies)
    assert_same(copies, tensors)


@pytest.mark.parametrize("weights, expected", [(1000, [1, 5, 10, 20]), (27_000_000, [1])])
def test_only_a_small_model_is_copied_often_at_first(weights, expected):
    model = nn.Linear(1, 1)
    model.ballast = nn.Parameter(torch.zeros(weights))
    guard = surefoot.Guard(model, torch.optim.SGD(model.parameters(), 0.01))
    taken = set()
    for _ in range(21):
        guard.step(torch.ones(2, 1), lambda x: (model(x).square().sum(), len(x)))
        taken.add(guard._kit.recovery.history.newest.step)
    assert sorted(taken) == expected


@pytest.mark.parametrize("store", [InMemory, OnDisk])
def test_a_snapshot_holds_tensors_of_any_strides(store):
    tensors = [torch.ones(4, 4)[:1, 0], torch.ones(2, 3).T, torch.full((2,), 1j).conj()]
    before, snapshots = [tensor.clone() for tensor in tensors], store()
    snapshots.write(0, tensors)
    for tensor in tensors:
        tensor.zero_()
    snapshots.read(0, tensors)
    snapshots.drop(0)
    assert all(map(torch.equal, tensors, before))
