import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from surefoot.tasks.base import Progress
from surefoot.tasks.speech.models.presets import PRESETS
from surefoot.tasks.speech.search.transducer import Scorer, TransducerSearch
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.transducer import lattice, loss
from surefoot.tasks.speech.transducer.head import Transducer
from tests.support.tasks import speech

TOKENS, VOCABULARY = np.array([7, 2, 8, 0, 3]), 9
FRAMES = {False: np.array([6, 4, 2, 5, 1]), True: np.array([12, 4, 8, 5, 4])}  # by `monotonic`
both_lattices = pytest.mark.parametrize("monotonic", [False, True])


@pytest.fixture(params=["compiled", "vectorised"], autouse=True)
def method(request, monkeypatch):
    monkeypatch.setattr(lattice, "compiled", getattr(lattice, request.param))
    torch.manual_seed(0)


def targets_of(tokens):
    targets = torch.randint(1, VOCABULARY, (len(tokens), tokens.max() + 1))
    return targets * (torch.arange(targets.shape[1]) < torch.tensor(tokens)[:, None])


def enumerated(scores, target, frames, monotonic, places=None):
    """Minus the log of the sum over every path. `scores` is [frames, tokens + 1, vocabulary]."""
    paths = []
    choose = itertools.combinations if monotonic else itertools.combinations_with_replacement
    for times in choose(range(frames), len(target)):
        arcs = [(t, u, target[u]) for u, t in enumerate(times)]
        arcs += [
            (t, sum(when <= t for when in times), 0)
            for t in range(frames)
            if not (monotonic and t in times)
        ]
        if places is None or all(u in places[t] for t, u, _ in arcs):
            paths.append(scores[tuple(torch.tensor(arcs).T)].sum())
    return -torch.stack(paths).logsumexp(0)


def all_enumerated(scores, targets, monotonic, places=None):
    frames = FRAMES[monotonic]
    return torch.stack(
        [
            enumerated(
                scores[n], targets[n, :count].tolist(), frames[n], monotonic, places and places[n]
            )
            for n, count in enumerate(TOKENS)
        ]
    )


def assert_alike(found, expected, inputs):
    assert torch.allclose(found.double(), expected, rtol=1e-6, atol=1e-5)
    weights = torch.linspace(0.5, 1, len(found))
    ours, theirs = (torch.autograd.grad((x * weights).sum(), inputs) for x in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@both_lattices
@pytest.mark.parametrize("smoothing", [0, 0.25])
def test_the_simple_loss_is_the_sum_over_all_paths(smoothing, monotonic):
    frames, targets = FRAMES[monotonic], targets_of(TOKENS)
    encoded, expected = (
        (torch.randn(5, n, VOCABULARY) * 2).requires_grad_() for n in (frames[0], 9)
    )
    found, *_ = loss.simple_loss(
        encoded, expected, targets, frames, TOKENS, smoothing, 0, monotonic
    )
    alone = expected.double()[:, None]
    scores = (encoded.double()[:, :, None] + alone).log_softmax(-1)
    scores = (1 - smoothing) * scores + smoothing * alone.log_softmax(-1)
    assert_alike(found, all_enumerated(scores, targets, monotonic), [encoded, expected])


@both_lattices
@pytest.mark.parametrize("size", [5, 100])
def test_the_pruned_loss_is_the_sum_over_the_paths_within_its_bounds(size, monotonic):
    frames, targets = FRAMES[monotonic], targets_of(TOKENS)
    logits = (torch.randn(5, frames[0], 9, VOCABULARY) * 2).requires_grad_()
    guides = (torch.randn(5, n, VOCABULARY) * 2 for n in (frames[0], 9))
    _, *use = loss.simple_loss(*guides, targets, frames, TOKENS, 0.25, 0, monotonic)
    places = loss.bounds(*use, frames, TOKENS, size, monotonic)
    kept = logits.gather(2, places[..., None].expand(-1, -1, -1, VOCABULARY))
    found = loss.pruned_loss(kept, places, targets, frames, TOKENS, 0, monotonic)
    within = places.tolist() if size == 5 else None
    scores = logits.double().log_softmax(-1)
    assert_alike(found, all_enumerated(scores, targets, monotonic, within), [logits])


@both_lattices
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.slow
def test_bounds_leave_a_path_exactly_when_alignability_says_so(size, monotonic):
    frames, tokens = np.array([*itertools.product(range(1, 7), range(26))]).T
    targets = targets_of(tokens)
    guides = (torch.randn(len(frames), n, VOCABULARY) * 5 for n in (6, 26))
    _, *use = loss.simple_loss(*guides, targets, frames, tokens, 0.25, 0, monotonic)
    places = loss.bounds(*use, frames, tokens, size, monotonic)
    logits = torch.randn(*places.shape, VOCABULARY)
    found = loss.pruned_loss(logits, places, targets, frames, tokens, 0, monotonic)
    faults = (
        Alignment(False, size, monotonic=monotonic).why_unalignable(160 * (4 * t + 5), [1] * u)
        for t, u in zip(frames, tokens, strict=True)
    )
    assert found.isfinite().tolist() == [fault is None for fault in faults]


@both_lattices
def test_bounds_follow_a_sharp_alignment(monotonic):
    frames, tokens = np.array([40]), np.array([12])
    times = [1, 2, 3, 3 + monotonic, 5, 20, 21, 22, 36, 37, 38, 38 + monotonic]
    align = lattice.align_monotonic if monotonic else lattice.align
    blank, token = torch.zeros(1, 40, 13), torch.full((1, 40, 13), -30.0)
    token[0, times, range(12)] = 0
    total, *use = align(blank, token, frames, tokens)
    assert use[1][0, :, :-1].argmax(0).tolist() == times
    places = loss.bounds(*use, frames, tokens, 3, monotonic)
    pruned = torch.full_like(blank, -torch.inf).scatter(2, places, 0)
    assert align(pruned, token, frames, tokens)[0].item() == pytest.approx(total.item(), abs=1e-5)


def test_a_long_utterance_keeps_its_gradient_and_a_nan_is_not_hidden():
    blank, token = torch.randn(2, 2, 1500, 301) - 6
    blank[1, 700, 140] = torch.nan
    total, by_blank, by_token = lattice.align(blank, token, np.full(2, 1500), np.full(2, 300))
    assert torch.allclose(by_blank[0].sum(1), torch.ones(1500), atol=1e-5)
    assert torch.allclose(by_token[0, :, :-1].sum(0), torch.ones(300), atol=1e-5)
    assert total.isnan().tolist() == [False, True]


def test_the_prior_peaks_at_an_even_pace_whatever_the_padding():
    prior = loss.even_pace(np.array([45, 25]), np.array([2, 1]), torch.device("cpu"))
    assert prior.isfinite().all() and prior.max() < 1e-6
    times = prior[0, :, :2].argmax(0).tolist()
    assert times[0] in (14, 15) and times[1] in (29, 30)
    share = (np.arange(25) + 0.5) / 25
    assert prior[1, :25, 0].numpy() == pytest.approx(np.log(4 * share * (1 - share)) / 2, abs=1e-6)


def test_only_a_new_model_in_its_warm_up_is_guided():
    task, model = speech.model(loss="transducer", dropout=0)

    def parts(steps):
        task.before_step(model, Progress(0, steps, 0))
        return task.loss(model, speech.batch()).parts

    early, fading, late = map(parts, (2000, 3000, 4000))
    assert all(early[name] > fading[name] > late[name] for name in ("simple", "pruned"))
    model.eval()
    assert parts(0) == late


@pytest.mark.slow
@both_lattices
@pytest.mark.parametrize("context", [1, 2])
@torch.no_grad()
def test_a_wide_beam_finds_the_likeliest_text_and_greedy_the_likeliest_arcs(context, monotonic):
    head = Transducer(replace(PRESETS["tiny"], context=context, monotonic=monotonic), 3)
    for parameter in head.parameters():
        parameter *= 1.5 if monotonic else 3
    length, longest, most = (4, 4, 1) if monotonic else (2, 6, 6)
    x, frames, differs = torch.randn(12, length, head.frames.in_features), np.full(12, length), 0
    candidates = [one for n in range(longest + 1) for one in itertools.product([1, 2], repeat=n)]

    def scores(one, tokens):
        states = head.tokens(head.decoder(torch.tensor([tokens], dtype=torch.int64), None))
        return head.join(head.frames(one)[:, None], states).log_softmax(-1)

    scorer = Scorer(head, 6)
    found = (
        [TransducerSearch(scorer, 200).run(one) for one in x],
        scorer.greedy(x, frames, [()] * 12),
    )
    for one, best, greedy in zip(x, *found, strict=True):
        assert best == min(
            candidates, key=lambda c: enumerated(scores(one, c), c, length, monotonic)
        )
        walked = []
        for t in range(length):
            for _ in range(most):
                walked += filter(None, [int(scores(one, walked)[t, -1].argmax())])
        assert greedy == tuple(walked)
        differs += best != greedy
    assert differs
