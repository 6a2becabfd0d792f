"""Beam search against transformers' `generate`; n-best lists, sampling and scores."""

from collections import Counter

import pytest
import torch

from surefoot.errors import BadExample, InputError
from surefoot.tasks.seq2seq.decoding import search
from surefoot.tasks.seq2seq.demo_data import pairs
from surefoot.tasks.seq2seq.passes import Passes
from surefoot.tasks.seq2seq.task import Seq2Seq
from surefoot.utils import cpu_kernels
from tests.support.tasks import seq2seq

SOURCES = [" ".join(p["source"].split()[: 1 + n % 7]) for n, p in enumerate(pairs(14, 3))]


def ending(kind):
    """A random model that ends its outputs at many different lengths."""
    model = seq2seq.translator(kind).eval()

    def favour_the_end(_, __, logits):
        logits[..., model.tokenizer.eos_token_id] += (3 if kind == "tiny" else 1.7) * logits.std(-1)

    model.network.get_output_embeddings().register_forward_hook(favour_the_end)
    return model


def predict(model, inputs=SOURCES, **options):
    with torch.inference_mode():
        return Seq2Seq(**{"max_target_length": 20} | options).predict(model, inputs)


def texts(results):
    return [[one["target"] for one in result["n_best"]] for result in results]


@pytest.mark.parametrize("kind", ["tiny", "t5", "t5-v1.1"])
@pytest.mark.parametrize(("beam", "threads", "penalty"), [(1, 99, 1), (4, 99, 1), (3, 0, 0.5)])
def test_the_search_gives_the_outputs_and_scores_of_generate(
    monkeypatch, kind, beam, threads, penalty
):
    monkeypatch.setattr(cpu_kernels, "_MAX_THREADS", threads)
    model = ending(kind)
    model.network.generation_config.length_penalty = penalty if beam > 1 else None
    with monkeypatch.context() as patch:
        patch.setattr(model.network, "generate", None)
        ours = predict(model, beam=beam, n_best=beam)
    model.passes = Passes(model.network)
    theirs = predict(model, beam=beam, n_best=beam)
    assert texts(ours) == texts(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert one.get("truncated") == other.get("truncated")
        scores = [[entry["score"] for entry in result["n_best"]] for result in (one, other)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert len({entry["tokens"] for one in ours for entry in one["n_best"]}) > 1


def test_a_rule_that_the_search_lacks_is_still_obeyed():
    model = seq2seq.translator("tiny").eval()
    assert any(
        len(set(words)) < len(words) for words in (r["target"].split() for r in predict(model))
    )
    model.network.generation_config.no_repeat_ngram_size = 1
    assert all(
        len(set(words)) == len(words) for words in (r["target"].split() for r in predict(model))
    )


@pytest.mark.parametrize("size", [9, 700, 1000, 4096])
def test_the_fast_top_k_is_torchs(size):
    values = torch.randn(50, size, generator=torch.Generator().manual_seed(size))
    values[0, -3:] += 9
    values[1, 70:75] += 9
    assert all(map(torch.equal, search._top(values, 5), values.topk(5)))


@pytest.mark.parametrize("kind", ["lstm", "tiny"])
def test_an_n_best_list_is_sorted_and_scoring_its_pairs_gives_its_scores(kind):
    model = ending(kind)
    results = predict(model, n_best=6)
    assert len(results[0]["n_best"]) == 6
    assert texts(results) == texts([predict(model, [one], n_best=6)[0] for one in SOURCES])
    compared = 0
    for result in results:
        scores = [one["score"] for one in result["n_best"]]
        assert scores == sorted(scores, reverse=True)
        assert result["target"] == result["n_best"][0]["target"]
        given = [{"source": result["source"], "target": one["target"]} for one in result["n_best"]]
        for one, scored in zip(result["n_best"], predict(model, given, score=True), strict=True):
            if one["tokens"] == scored["tokens"] and "truncated" not in one:  # no hidden token
                assert scored["score"] == pytest.approx(one["score"], abs=1e-3)
                compared += 1
    assert compared > 20


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize(("top_k", "temperature"), [(0, 1.0), (3, 2.0)])
def test_samples_follow_the_models_distribution(stock, top_k, temperature):
    model = seq2seq.translator("t5-v1.1").eval()
    model.passes = Passes(model.network) if stock else model.passes
    options = {"sampling_topk": top_k, "sampling_temperature": temperature}
    with torch.no_grad():
        source = model.pad([model.tokenizer("cat").input_ids], 9)
        logits = model(source, model.pad([[2]], 9))[0] / temperature
    best = logits.topk(top_k or len(logits))
    seen, chosen = Counter(), model.tokenizer.batch_decode

    def count_first_tokens(rows):
        seen.update(ids[0] for ids in rows if ids)
        return chosen(rows)

    model.special_ids, model.tokenizer.batch_decode = set, count_first_tokens
    predict(model, ["cat"], n_best=1500, max_target_length=4, **options)
    assert seen.keys() <= set(best.indices.tolist())
    for token, probability in zip(best.indices.tolist(), best.values.softmax(0), strict=True):
        assert seen[token] / 1500 == pytest.approx(float(probability), abs=0.04)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model = ending("tiny")
    together = predict(model, sampling_topk=0)
    assert together == [predict(model, [one], sampling_topk=0)[0] for one in SOURCES]
    assert together != predict(model, sampling_topk=0, sampling_seed=1)
    greedy = predict(model, beam=1)
    assert predict(model, sampling_topk=1) == predict(model, sampling_temperature=1e-40) == greedy


def test_options_that_contradict_are_refused():
    with pytest.raises(InputError, match="Raise the beam"):
        Seq2Seq(beam=2, n_best=3)
    with pytest.raises(InputError, match="scores given pairs"):
        Seq2Seq(score=True, n_best=3)
    with pytest.raises(BadExample, match='"source" and "target"'):
        predict(ending("tiny"), [("a", "b")], score=True)
