"""Forced alignment against an enumeration of all paths; words; subtitles."""

from itertools import combinations, combinations_with_replacement, groupby, product

import numpy as np
import pytest
import torch

from surefoot.tasks.speech.models import ctc
from surefoot.tasks.speech.models.forced_alignment import Emission, align_ctc, align_transducer
from surefoot.tasks.speech.search.ctc import collapse
from surefoot.tasks.speech.text.subtitles import subtitles
from surefoot.tasks.speech.text.tokenizer import Units
from surefoot.tasks.speech.text.words import timed_words


@pytest.mark.parametrize("tokens", [(1,), (1, 1), (2, 1, 1), (1, 1, 1), (1, 2, 1, 2, 1, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_ctc_alignment_is_the_best_path(tokens, seed):
    logs = np.log(np.random.default_rng(seed).dirichlet([1] * 3, 6))
    paths = (path for path in product(range(3), repeat=6) if collapse(path, 0) == tokens)
    best = max(paths, key=lambda path: logs[range(6), path].sum())
    runs = [list(run) for token, run in groupby(range(6), best.__getitem__) if token]
    found = align_ctc(logs, tokens, 0)
    assert [(one.start, one.end) for one in found] == [(run[0], run[-1] + 1) for run in runs]


@pytest.mark.parametrize("monotonic", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_transducer_alignment_is_the_best_path(monotonic, seed):
    random = np.random.default_rng(seed)
    blanks, labels = -random.exponential(2, (4, 5)), -random.exponential(2, (3, 5))

    def score(frames):
        waits = (t for t in range(5) if not (monotonic and t in frames))
        return labels[range(3), frames].sum() + sum(
            blanks[sum(f <= t for f in frames), t] for t in waits
        )

    paths = (combinations if monotonic else combinations_with_replacement)(range(5), 3)
    found = align_transducer(blanks, labels, (7, 8, 9), monotonic)
    assert tuple(one.start for one in found) == max(paths, key=score)


def test_a_word_spans_its_letters_and_not_the_space_before_them():
    units = Units({"kind": "characters", "tokens": ["<blk>", "▁", "a", "b"], "blank": 0})
    emitted = [(2, 0, 1, 0.9), (3, 2, 4, 0.8), (1, 5, 6, 0.1), (3, 20, 21, 0.7), (1, 30, 31, 1)]
    assert timed_words(units, [Emission(*one) for one in emitted], 10, 0.04) == [
        {"word": "ab", "start": 10, "end": 10.16, "confidence": 0.8},
        {"word": "b", "start": 10.8, "end": 10.84, "confidence": 0.7},
    ]


def test_subtitles_break_at_pauses_and_keep_text_as_text():
    times = {"a<b": (0.2, 0.5), "c": (0.6, 1), "d": (3659.9996, 3661)}
    words = [{"word": word, "start": start, "end": end} for word, (start, end) in times.items()]
    assert subtitles(words, "a<b c d", "srt") == (
        "1\n00:00:00,200 --> 00:00:01,500\na<b c\n\n2\n01:01:00,000 --> 01:01:01,500\nd\n\n"
    )
    assert (
        subtitles(words[:2], "a<bc", "vtt")
        == "WEBVTT\n\n00:00:00.200 --> 00:00:01.500\na&lt;bc\n\n"
    )


@pytest.mark.parametrize("units", [4, 34, 500])
def test_a_new_ctc_head_takes_a_frame_for_a_blank(units):
    torch.manual_seed(0)
    blank = ctc.Head(96, units)(torch.randn(200, 96), False).softmax(1)[:, 0]
    assert 0.65 < blank.mean() < 0.9
