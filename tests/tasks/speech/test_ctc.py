import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from surefoot.tasks.speech.models import ctc
from surefoot.tasks.speech.search.ctc import ctc_search
from surefoot.tasks.speech.text.alignment import Alignment
from tests.support.tasks import speech


def test_a_transcript_is_alignable_exactly_when_its_loss_is_finite():
    for frames, count in itertools.product(range(1, 9), range(1, 7)):
        for tokens in itertools.product([1, 2], repeat=count):
            lengths, targets = (np.array([frames]), np.array([count])), torch.tensor([tokens])
            loss = ctc.loss(torch.zeros(1, frames, 3), lengths[0], targets, lengths[1], 0)
            fault = Alignment(True, None).why_unalignable(160 * (4 * frames + 5), tokens)
            assert loss.isfinite() == (fault is None)


def test_the_reason_for_being_unalignable_gives_the_numbers():
    said = "8 frames after subsampling cannot hold 6 tokens with 3 repeats (needs 9)"
    assert Alignment(True, 5).why_unalignable(160 * 37, [1, 1, 2, 2, 3, 3]) == said
    said = "1 frame after subsampling cannot hold 6 tokens at a prune range of 5 (needs 2)"
    assert Alignment(False, 5).why_unalignable(160 * 9, [1, 1, 2, 2, 3, 3]) == said
    said = "5 frames after subsampling cannot hold 6 tokens at one a frame (needs 6)"
    assert Alignment(False, 5, monotonic=True).why_unalignable(160 * 25, [1, 1, 2, 2, 3, 3]) == said


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_the_likeliest_transcript(blank):
    torch.manual_seed(0)
    logits, frames = torch.randn(20, 6, 3), np.array([5, 6] * 10)
    expected, greedy = [], []
    for scores, length in zip(logits.softmax(-1).numpy(), frames, strict=True):
        totals, paths = Counter(), {}
        for path in itertools.product(range(3), repeat=length):
            said = tuple(token for token, _ in itertools.groupby(path) if token != blank)
            totals[said] += (probability := scores[range(length), path].prod())
            paths[probability] = said
        expected.append(totals.most_common(1)[0][0])
        greedy.append(paths[max(paths)])
    rows = [one[:length] for one, length in zip(logits.numpy(), frames, strict=True)]
    assert [ctc_search(blank, 200).run(one) for one in rows] == expected != greedy
    assert [ctc_search(blank, 1).run(one) for one in rows] == greedy


def test_the_consistency_loss_draws_each_view_towards_the_other():
    torch.manual_seed(0)
    logits, frames = torch.randn(4, 5, 3, requires_grad=True), np.array([5, 2, 5, 2])
    found, expected = ctc.inconsistency(logits, frames), 0
    for row, count in enumerate(frames):
        own, other = logits[row, :count].softmax(1), logits[row - 2, :count].softmax(1).detach()
        expected += (other * (other / own).log()).sum()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, logits) for one in (found, expected)))


def test_cr_ctc_trains_on_two_views_with_one_warp_and_scores_on_one(recordings, tmp_path):
    rows = speech.cached(tmp_path, recordings / "dev.jsonl").sample(3).slice(0, 3)
    task, model = speech.model(dropout=0, cr_ctc=0.5)
    batch = task.collate(model, rows)
    first, second = batch.inputs.values.chunk(2)
    assert len(first) == 3 and 0.2 < (first == second).float().mean() < 0.9
    total, _, parts = task.loss(model, batch)
    assert parts["consistency"] > 0
    torch.testing.assert_close(total, parts["ctc"] + 0.5 * parts["consistency"])
    assert len(task.collate(model.eval(), rows).inputs.values) == 3
