"""The packed passes, the chunked loss and the LSTM, each against an independent implementation."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from surefoot.guard.nonfinite.activation_trace import watching
from surefoot.guard.precision.cpu_emulation import emulate_half
from surefoot.tasks.seq2seq import chunked_loss
from surefoot.tasks.seq2seq.packed.dropout import dropout
from surefoot.tasks.seq2seq.passes import Passes
from surefoot.utils import cpu_kernels
from tests.support.tasks import seq2seq

TRANSFORMERS = ["tiny", "t5", "t5-v1.1", "mt5"]


@pytest.fixture(params=["kernels", "torch"])
def either(request, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_MAX_THREADS", 1000 if request.param == "kernels" else 0)


def batch(model, lengths=((3, 9), (11, 2), (1, 1), (7, 7))):
    torch.manual_seed(1)
    sides = zip(*lengths, strict=True)
    return [model.pad([torch.randint(3, 30, (n,)).tolist() for n in side], 999) for side in sides]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", TRANSFORMERS)
@pytest.mark.parametrize("longest", [9, 150])
def test_the_loss_and_gradients_are_those_of_a_stock_pass(either, kind, longest):
    model = seq2seq.translator(kind)
    given = batch(model, [(3, longest), (longest, 2), (1, 1), (7, longest)])
    ours = model.loss(*given, 0.1)
    found = gradients(model, ours)
    model.passes = Passes(model.network)
    theirs = model.loss(*given, 0.1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(found, gradients(model, theirs), rtol=1e-3, atol=1e-3)
    assert not any(one.is_sparse for one in found.values())


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_a_step_makes_one_dense_gradient_of_the_embeddings(kind):
    model = seq2seq.translator(kind)
    table, loss = model.network.get_input_embeddings().weight, model.loss(*batch(model), 0)
    nodes, seen, dense = [loss.grad_fn], set(), []
    for node in nodes:
        for place, (source, _) in enumerate(node.next_functions):
            if getattr(source, "variable", None) is table:
                node.register_hook(lambda made, _, n=place: dense.append(not made[n].is_sparse))
            elif source and source not in seen:
                seen.add(source)
                nodes.append(source)
    loss.backward()
    assert len(dense) > 1 and sum(dense) == 1


@pytest.mark.parametrize("kind", ["tiny", "t5-v1.1"])
def test_the_guard_sees_every_layer_that_it_sees_in_a_stock_pass(kind):
    model = seq2seq.translator(kind)

    def seen():
        with watching(model, products=False) as readings:
            model.loss(*batch(model), 0).backward()
        return {key[:2] for key in readings if key.module not in ("network", "network.model")}

    ours, model.passes = seen(), Passes(model.network)
    assert ours == seen() and ("network.lm_head", "output") in ours


@pytest.mark.parametrize("kind", ["tiny", "t5"])
def test_dropout_is_applied_as_often_as_in_a_stock_pass(kind):
    model = seq2seq.translator(kind, dropout=0.3)

    def spread():
        given = batch(model, [(6, 6)] * 300)
        same = [one._replace(ids=one.ids[:1].expand(300, -1)) for one in given]
        return float(model(*same).detach().view(300, 6, -1).std(0).mean())

    ours, model.passes = spread(), Passes(model.network)
    assert ours == pytest.approx(spread(), rel=0.03)


def test_a_copy_of_a_model_runs_its_own_weights():
    model = seq2seq.translator("tiny")
    before, twin = model(*batch(model)), copy.deepcopy(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(twin(*batch(twin)), before)


def test_dropout_is_unbiased_independent_and_repeats_with_the_seed(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_MAX_THREADS", 1000)
    x = torch.ones(500, 512, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(x, 0.25), dropout(x, 0.25)
    assert first.unique().tolist() == [0, pytest.approx(4 / 3)]
    kept = (first.detach() > 0).float()
    assert kept.mean() == pytest.approx(0.75, abs=0.004)
    for other in (second.detach(), kept.roll(1, 0), kept.roll(1, 1)):
        assert torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1].abs() < 0.01
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, 0.25), first)
    assert dropout(x * math.nan, 0.5).isnan().all()


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("half", [False, True])
def test_the_chunked_loss_is_cross_entropy_and_stores_no_logits(smoothing, half):
    torch.manual_seed(0)
    states, head, labels = torch.randn(700, 8), nn.Linear(8, 90), torch.randint(90, (700,))
    inputs, stored = (states.requires_grad_(), head.weight, head.bias), []
    expected = functional.cross_entropy(
        head(states), labels, reduction="sum", label_smoothing=smoothing
    )
    with (
        torch.autocast("cpu", torch.bfloat16, half),
        torch.autograd.graph.saved_tensors_hooks(lambda t: stored.append(t) or t, lambda t: t),
    ):
        loss = chunked_loss.linear_cross_entropy(*inputs, labels, smoothing)
    assert not any(one.dim() == 2 and one.shape[1] == 90 for one in stored)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3 if half else 1e-5)
    found, wanted = (torch.autograd.grad(one / 7, inputs) for one in (loss, expected))
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).norm() < (0.02 if half else 1e-5) * other.norm()


def reference_lstm(network, source, previous):
    """One pair through torch's own LSTM and cell, with autograd's gradients."""
    encoder, decoder = network.encoder, network.decoder.recurrence
    x, states = encoder.embed_tokens(source), []
    for layer in encoder.layers:
        weights = {"weight_ih_l0": layer.input, "weight_hh_l0": layer.recurrent}
        weights |= {"bias_ih_l0": layer.bias, "bias_hh_l0": torch.zeros_like(layer.bias)}
        x, state = torch.func.functional_call(nn.LSTM(x.shape[1], x.shape[1]), weights, x)
        states.append(state)
    attended, outputs = torch.zeros_like(x[:1]), []
    for token in network.decoder.embed_tokens(previous)[:, None]:
        below = torch.cat([token, attended], 1)
        for n in range(len(states)):
            given, own = getattr(decoder, f"recurrent_{n}").chunk(2, 1)
            given = given if n else torch.cat([decoder.input, given], 1)
            bias = getattr(decoder, f"bias_{n}")
            states[n] = torch.lstm_cell(below, states[n], given, own, bias, bias * 0)
            below = states[n][0]
        context = (below @ encoder.to_keys(x).T).softmax(1) @ x
        outputs.append(attended := torch.cat([below, context], 1) @ decoder.attention.T)
    return network.lm_head(torch.cat(outputs))


def test_the_lstm_is_torchs_and_padding_changes_nothing():
    model = seq2seq.translator("lstm")
    source, target = batch(model)
    start, losses = torch.tensor([model.network.config.decoder_start_token_id]), []
    for row in range(len(source.ids)):
        ids, labels = (side.ids[row][side.real[row]] for side in (source, target))
        logits = reference_lstm(model.network, ids, torch.cat([start, labels[:-1]]))
        losses.append(functional.cross_entropy(logits, labels, reduction="sum"))
    ours = model.loss(source, target, 0)
    torch.testing.assert_close(ours, sum(losses))
    found = gradients(model, ours)
    torch.testing.assert_close(found, gradients(model, sum(losses)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["tiny", "lstm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_nearly_the_same_gradient(kind, dtype):
    model = seq2seq.translator(kind, gain=1)
    given = batch(model)

    def flat(loss):
        return torch.cat([one.flatten() for one in gradients(model, loss).values()])

    exact = flat(model.loss(*given, 0.1))
    with emulate_half(dtype):
        with torch.autocast("cpu", dtype):
            loss = model.loss(*given, 0.1)
        assert 0 < (flat(loss) - exact).norm() < 0.1 * exact.norm()
