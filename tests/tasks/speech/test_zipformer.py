import numpy as np
import pytest
import torch
from torch.nn import functional

from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.zipformer import attention, swoosh
from surefoot.tasks.speech.zipformer.context import Context
from surefoot.tasks.speech.zipformer.depthwise import Depthwise
from surefoot.tasks.speech.zipformer.regularizers import (
    Balancer,
    Whiten,
    limit_param_value,
    statistics,
)
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule
from surefoot.utils import cpu_kernels
from tests.support.tasks import speech

PUBLISHED = {
    "small": (23_285_615, 22_118_279),
    "medium": (65_549_011, 64_250_603),
    "large": (148_439_574, 147_010_094),
}


class Always(TrainingSchedule):
    def chance(self, probability):
        return True


@pytest.fixture(params=["compiled", "torch"])
def path(request, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_MAX_THREADS", 1000 if request.param == "compiled" else 0)
    torch.manual_seed(0)


def gradient(function, x, given):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, given)[0]


@pytest.mark.parametrize("preset", PUBLISHED)
def test_presets_have_the_published_number_of_parameters(preset):
    with torch.device("meta"):
        models = [speech.model(preset, 500, loss=loss)[1] for loss in ("transducer", "ctc")]
    assert tuple(sum(p.numel() for p in one.parameters()) for one in models) == PUBLISHED[preset]


@pytest.mark.parametrize(
    ("curve", "shift", "offset"), [(swoosh.SWOOSH_L, 4, 0.035), (swoosh.SWOOSH_R, 1, 0.313261687)]
)
def test_swoosh_follows_its_formula(path, curve, shift, offset):
    x, mask = torch.linspace(-100, 100, 6000).view(2, 100, 30), torch.rand(2, 1, 30)

    def formula(x):
        return (functional.softplus(x - shift) - 0.08 * x - offset) * mask

    given = torch.randn_like(x)
    assert torch.allclose(curve(x, mask).double(), formula(x.double()), rtol=1e-6, atol=1e-6)
    expected = gradient(formula, x.double(), given.double()).float()
    assert torch.allclose(gradient(lambda x: curve(x, mask), x, given), expected, atol=2e-6)
    assert not curve(torch.tensor([[[torch.nan, torch.inf, -torch.inf]]])).isfinite().any()


@pytest.mark.parametrize(
    ("frames", "bins", "kernel"),
    [(9, 19, (7, 7)), (2, 3, (7, 7)), (41, 1, (31, 1)), (1, 1, (15, 1))],
)
def test_the_depthwise_convolution_is_torchs(path, frames, bins, kernel):
    layer, x = Depthwise(10, *kernel), torch.randn(2, frames, bins, 10, requires_grad=True)
    theirs = functional.conv2d(x.permute(0, 3, 1, 2), layer.weight, layer.bias, 1, "same", 1, 10)
    outputs, given = (layer(x), theirs.permute(0, 2, 3, 1)), torch.randn_like(x)
    ours, expected = (
        [y, *torch.autograd.grad(y, [x, *layer.parameters()], given)] for y in outputs
    )
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-5)


def test_the_balancer_adds_its_penaltys_gradient_at_four_percent(path):
    x = torch.randn(6, 40, 32) * torch.logspace(-1.5, 1, 32) + torch.randn(32)
    given, balancer = torch.randn_like(x), Balancer((0.3, 0.7), (0.75, 5))

    def penalty(x):
        ratio, rms = x.mean((0, 1)) / x.std((0, 1), correction=0), x.square().mean((0, 1)).sqrt()
        centre, sizes = 0.8139535143 * np.arctanh(0.4), np.sqrt(np.pi / 2) * np.array([0.75, 5])
        too_small, too_large = (sizes[0] / rms).log().relu(), (rms / sizes[1]).log().relu()
        return ((ratio.abs() - centre).relu() + too_small + too_large).sum()

    push = gradient(penalty, x.double(), None)
    expected = given + 0.04 * given.abs() * push / (push.square().mean((0, 1)).sqrt() + 1e-30)
    found = gradient(lambda x: balancer(x, Always(0)), x, given)
    assert torch.allclose(found.double(), expected, atol=1e-5)
    share = statistics(balancer)[""]["unbalanced"]
    assert 0 < share == pytest.approx(int(push[0, 0].count_nonzero()) / 32, abs=1e-3) and share < 1


@pytest.mark.parametrize("groups", [1, 4])
def test_whitening_acts_above_its_limit_only(path, groups):
    x, given = torch.randn(6, 40, 32) * torch.logspace(-1, 1, 32), torch.randn(6, 40, 32)

    def metric(x):
        covariances = (part.T.cov() for part in x.flatten(0, 1).chunk(groups, 1))
        values = torch.cat([torch.linalg.eigvalsh(one) for one in covariances])
        return values.square().mean() / values.mean().square()

    push, measured = gradient(metric, x.double(), None).float(), float(metric(x))
    low, high = Whiten(0.99 * measured, groups), Whiten(1.01 * measured, groups)
    expected = given + 0.01 * given.norm() * push / push.norm()
    assert torch.allclose(gradient(lambda x: low(x, Always(0)), x, given), expected, atol=1e-6)
    assert torch.equal(gradient(lambda x: high(x, Always(0)), x, given), given)
    assert statistics(low)[""]["whitening"] == pytest.approx(measured, abs=1e-3)


def test_constant_activations_keep_the_gradient_finite(path):
    for module in Balancer(), Whiten(1):
        for x in torch.zeros(2, 5, 8), torch.full((2, 5, 8), 3.0), torch.ones(1, 1, 8):
            assert gradient(lambda x: module(x, Always(0)), x, x + 1).isfinite().all()  # noqa: B023


def test_a_parameter_out_of_range_is_only_pushed_back():
    x, given = torch.tensor([-1.0, -1, 0.5, 2, 2]), torch.tensor([1.0, -1, 1, 1, -1])
    found = gradient(lambda x: limit_param_value(x, 0, 1, Always(0)), x, given)
    assert found.tolist() == [-1, -1, 1, 1, 1]


def test_attention_scores_depend_on_the_offset_from_query_to_key():
    torch.manual_seed(0)
    module, x = attention.AttentionWeights(16, 2, 8, 4, 48), torch.randn(1, 5, 16) * 5
    table = attention.relative_positions(5, 48, x.device) * 20
    queries, keys, places = (
        one.view(5, 2, -1) for one in module.expand(x[0]).split([16, 16, 8], 1)
    )
    offsets = module.positions(table).view(9, 2, 4)[4 + torch.arange(5) - torch.arange(5)[:, None]]
    scores = torch.einsum("ihd,jhd->hij", queries, keys)
    scores += torch.einsum("ihd,ijhd->hij", places, offsets)
    found = module(x, table, Context.of(np.array([5]), x), None)
    assert torch.allclose(found[0], scores.softmax(-1), atol=1e-5)


def test_the_frames_that_alignability_counts_are_those_of_the_model():
    _, model = speech.model()
    for length in range(9, 45):
        x, frames, _ = model.eval()(speech.batch([length]).inputs)
        assert x.shape[1] == frames[0] == Alignment(True, None).frames(160 * length)
    assert Alignment(True, None).frames(160 * 8) == 0


def test_without_randomness_any_micro_batching_gives_the_same_loss_and_gradient():
    (task, model), whole = speech.model(dropout=0, loss="both"), speech.batch()
    total = task.loss(model, whole).total
    total.backward()
    expected = speech.gradient(model)
    model.zero_grad()
    pieces = sum(task.loss(model, speech.alone(whole, n)).total for n in range(3))
    pieces.backward()
    assert pieces.item() == pytest.approx(total.item(), rel=1e-6)
    assert (speech.gradient(model) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.slow
def test_a_training_pass_repeats_under_one_seed_and_a_loss_scale_cancels():
    (task, model), batch, found = speech.model(loss="both"), speech.batch(), []
    model.batch_count = 0
    for layer in model.encoder.stacks[0].layers:  # so that large scores are penalised
        layer.weights.expand.weight.data *= 30
    for seed, scale in (0, 1), (0, 1024), (1, 1):
        torch.manual_seed(seed)
        model.zero_grad()
        for _ in range(6):
            (task.loss(model, batch).total * scale).backward()
        found.append(speech.gradient(model) / scale)
    assert torch.allclose(found[0], found[1]) and found[0].norm() != found[2].norm()
