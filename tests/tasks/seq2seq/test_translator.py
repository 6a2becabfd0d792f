import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from surefoot.guard.precision.cpu_emulation import emulate_half
from surefoot.tasks.base import Progress
from surefoot.tasks.seq2seq import predictions
from surefoot.tasks.seq2seq.demo_data import pairs
from surefoot.tasks.seq2seq.presets import PRESETS
from surefoot.tasks.seq2seq.task import Seq2Seq
from tests.support.data import write_jsonl
from tests.support.tasks import seq2seq

KINDS = ["t5", "t5-v1.1", "mt5", "bart", "marian"]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    rows = [
        {"source": " ".join(p["source"].split()[: 1 + n]), "target": p["target"]}
        for n, p in enumerate(pairs(8, 0))
    ]
    return write_jsonl(tmp_path_factory.mktemp("uneven") / "a.jsonl", rows)


@pytest.fixture
def make(tmp_path, uneven):
    def made(kind, plant=None, **options):
        folder = seq2seq.pretrained(tmp_path / "model", kind, plant)
        options = {"model": str(folder), "dropout": 0.0} | options
        task, model, spec, corpus = seq2seq.prepared(tmp_path, uneven, **options)
        return (
            task,
            model,
            lambda dtype: task.prepare_model(model, spec, corpus, dtype),
            corpus.sample(8),
        )

    return made


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def distance(one, other):
    return float((one - other).norm() / other.norm())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_and_its_gradient_are_those_of_transformers(make, kind):
    task, model, _, rows = make(kind)
    total, tokens = task.loss(model, task.collate(model, rows))
    source, labels = (
        pad_sequence(list(map(torch.tensor, rows[side].to_pylist())), True, padding)
        for side, padding in (("source", 0), ("target", -100))
    )
    theirs = model.network(input_ids=source, attention_mask=source != 0, labels=labels).loss
    assert (total / tokens).item() == pytest.approx(theirs.item(), rel=1e-5)
    assert distance(gradient(model, total / tokens), gradient(model, theirs)) < 1e-5


def test_label_smoothing_is_for_training_only(make):
    task, model, _, rows = make("t5", label_smoothing=0.2)
    batch = task.collate(model, rows)
    logs = model(batch.source, batch.target).log_softmax(1)
    plain = -logs.gather(1, batch.target.ids[batch.target.real][:, None]).sum()
    smoothed, expected = task.loss(model, batch)[0], 0.8 * plain - 0.2 * logs.mean(1).sum()
    assert smoothed.item() == pytest.approx(expected.item(), rel=1e-5)
    assert distance(gradient(model, smoothed), gradient(model, expected)) < 1e-5
    assert task.loss(model.eval(), batch)[0].item() == pytest.approx(plain.item(), rel=1e-5)


@torch.no_grad()
def test_limits_differ_between_training_and_evaluation_and_truncation_is_counted(make):
    task, model, adapt, rows = make("t5", max_source_length=5, eval_source_length=7)
    (said,) = adapt("fp32")[1][:1]
    assert (said["code"], said["sources"], said["targets"]) == ("truncated", 4, 0)
    source = task.collate(model, rows).source
    assert source.ids[-1].tolist() == [*rows["source"][-1].as_py()[:4], 2]
    assert rows["_size"][-1].as_py() == 5 + len(rows["target"][-1])
    quick = task.during_training()
    assert quick.count(model.eval(), quick.collate(model, rows))["truncated_sources"] == 2


def test_half_precision_pads_to_multiples_of_eight_within_the_positions(make):
    _, model, adapt, _ = make("bart")
    assert model.pad([[5] * 9], 512).ids.shape == (1, 9)
    adapt("bf16")
    assert [model.pad([[5] * n], 512).ids.shape[1] for n in (8, 9, 17, 99)] == [8, 16, 20, 20]


def test_checkpointing_activations_stores_less_for_the_same_gradient(make):
    task, model, adapt, rows = make("t5", checkpoint_activations=True, dropout=0.1)

    def measured():
        torch.manual_seed(0)
        stored = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: stored.append(t) or t, lambda t: t):
            total, _ = task.loss(model, task.collate(model, rows))
        return len(stored), gradient(model, total)

    plain, _, saving = measured(), adapt("fp32"), measured()
    assert saving[0] < plain[0] / 3 and distance(saving[1], plain[1]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "at_a_quarter"), [("linear", 0.2), ("sigmoid", 0.038)])
def test_scheduled_sampling_feeds_the_decoder_its_own_tokens(make, schedule, at_a_quarter):
    task, model, _, rows = make("t5-v1.1", sampling=0.8, sampling_schedule=schedule)
    batch, given = task.collate(model, rows.take(list(range(8)) * 20)), []
    logged = task.before_step(model, Progress(0.25, 0, 0))
    assert logged == {"sampling_probability": pytest.approx(at_a_quarter, abs=0.001)}
    model.network.decoder.embed_tokens.register_forward_pre_hook(lambda _, a: given.append(a[0]))
    with emulate_half(torch.bfloat16), torch.autocast("cpu", torch.bfloat16):
        task.loss(model, batch)[0].backward()
    swapped = (given[-1] != given[-2])[batch.target.real.nonzero()[:, 1] > 0]
    assert swapped.float().mean().item() == pytest.approx(at_a_quarter, rel=0.3)
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5-v1.1", "mt5"])
@pytest.mark.parametrize("plant", ["after", "before"])
def test_an_overflowing_t5_gets_the_gradient_of_fp32_with_no_weight_changed(make, kind, plant):
    task, model, adapt, rows = make(kind, plant)
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def in_fp16():
        with emulate_half(torch.float16):
            with torch.autocast("cpu", torch.float16):
                total, _ = task.loss(model, task.collate(model, rows))
            return gradient(model, total)

    assert not in_fp16().isfinite().all()
    assert "rescaled" in [said["code"] for said in adapt("fp16")[1]]
    exact = gradient(model, task.loss(model, task.collate(model, rows))[0])
    assert distance(in_fp16(), exact) < 0.01
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_predictions_keep_their_order_and_never_come_from_nan(make):
    task, model, _, _ = make("t5-v1.1", max_source_length=6, max_target_length=5, prefix="The")
    texts = [pair["source"] for pair in pairs(3, 0)] + [" ", "cat"]
    results = task.predict(model.eval(), [*texts[:-1], {"source": "cat"}])
    assert results == [task.predict(model, [text])[0] for text in texts]
    assert results[3] == {"source": " ", "target": ""}
    assert "source" in results[0]["truncated"] and "source" not in results[4].get("truncated", [])
    stock = model.network.generate(**model.tokenizer("The cat", return_tensors="pt"), max_length=6)
    assert results[4]["target"] == model.tokenizer.decode(stock[0], skip_special_tokens=True)
    model.network.lm_head.weight.data[7] = math.nan
    with pytest.raises(FloatingPointError):
        task.predict(model, ["cat"])


@pytest.mark.parametrize("forced", [None, 2])
def test_an_output_that_is_truncated_says_so_even_if_its_end_token_is_forced(make, forced):
    task, model, _, _ = make("bart", max_target_length=6)
    model.eval().network.generation_config.forced_eos_token_id = forced
    model.network.final_logits_bias[0, 5] = 50
    assert task.predict(model, ["cat"])[0]["truncated"] == ["target"]
    model.network.final_logits_bias[0, 2] = 100
    assert "truncated" not in task.predict(model, ["cat"])[0]


def test_only_the_start_of_a_huge_source_is_tokenized(make, monkeypatch):
    task, model, _, _ = make("t5", max_source_length=8, max_target_length=4)
    lengths, encode = [], predictions.encode
    monkeypatch.setattr(
        predictions, "encode", lambda c, texts: lengths.extend(map(len, texts)) or encode(c, texts)
    )
    long, short = task.predict(model.eval(), ["cat " * 1_000_000, "cat " * 20])
    assert long["target"] == short["target"] and "source" in long["truncated"]
    assert max(lengths) == 100_000


def test_a_later_stage_keeps_the_depth_of_its_preset_and_no_other():
    earlier = {"preset": PRESETS["tiny"] | {"layers": 3, "decoder_layers": 3}}
    for name, expected in ("tiny", earlier), ("small", {"preset": PRESETS["small"]}):
        assert Seq2Seq(name).extend(earlier, {"preset": PRESETS[name]}) == expected
