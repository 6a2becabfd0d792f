from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pytest

from surefoot.data.rows import DRAW
from surefoot.tasks.speech.features.joining import Utterance, joined
from surefoot.tasks.speech.models.presets import PRESETS
from surefoot.tasks.speech.task import Speech
from surefoot.tasks.speech.text import units
from surefoot.tasks.speech.text.alignment import HOP, Alignment
from tests.support.tasks import speech

CHARACTERS = units.Units(speech.VOCABULARY)


def utterances(lengths, tokens=(2,)):
    """Each frame holds its utterance's number, which the second view has negated."""
    ones = [np.full((length, 1), n + 1) for n, length in enumerate(lengths)]
    return [Utterance([one, -one], list(tokens)) for one in ones]


def groupings(given, vocabulary=CHARACTERS):
    return [joined(given, vocabulary, np.random.default_rng(seed)) for seed in range(20)]


@pytest.mark.parametrize("kind", units.KINDS)
def test_joined_tokens_are_those_of_the_joined_text(kind):
    texts = ["one two", "", "two", "seven one"]
    cutter = units.Units(units.build(kind, None, lambda: iter(texts)))
    for first in texts:
        for second in texts:
            found = cutter.joined(cutter.encode(first)[0], cutter.encode(second)[0])
            assert found == cutter.encode(f"{first} {second}".strip())[0]


@pytest.mark.parametrize(
    ("lengths", "counts"),
    [
        ([50] * 6, {6, 3, 2}),
        ([50] * 3, {3, 1}),
        ([50], {1}),
        ([900] * 6, {6, 3}),
        ([1100] * 6, {6}),
    ],
)
def test_every_frame_is_kept_in_order_with_little_padding_and_within_20_seconds(lengths, counts):
    given = utterances(lengths)
    assert {len(groups) for groups in groupings(given)} == counts
    for groups in groupings(given):
        for view in 0, 1:
            found, expected = ([one.views[view] for one in side] for side in (groups, given))
            assert np.array_equal(np.concatenate(found), np.concatenate(expected))
        assert all(one.tokens.count(2) == len(np.unique(one.views[0])) for one in groups)


@pytest.mark.parametrize("kind", ["characters", "words"])
@pytest.mark.parametrize("frames", range(17, 21))
def test_utterances_with_no_frame_to_spare_can_be_aligned_together(frames, kind):
    alignment, vocabulary = Alignment(True, 5, monotonic=True), speech.VOCABULARY | {"kind": kind}
    assert alignment.frames(frames * HOP) == 3
    for groups in groupings(utterances([frames] * 6, (2, 3, 2)), units.Units(vocabulary)):
        for one in groups:
            assert not alignment.why_unalignable(len(one.views[0]) * HOP, one.tokens)


@pytest.mark.parametrize(
    ("preset", "dropout", "training", "counts"),
    [
        ("tiny", None, True, {6, 3, 2}),
        ("tiny-streaming", None, True, {6, 3, 2}),
        ("tiny", 0, True, {6}),
        ("tiny", None, False, {6}),
    ],
)
def test_only_training_with_noise_joins(recordings, tmp_path, preset, dropout, training, counts):
    rows = next(speech.cached(tmp_path, recordings / "train.jsonl").scan())[:6]
    task, shape = Speech(preset, dropout), asdict(PRESETS[preset])
    model = task.build({"shape": shape, "dropout": dropout, "vocabulary": speech.VOCABULARY})
    drawn = (rows.append_column(DRAW, pa.array([draw] * 6)) for draw in range(12))
    batches = [task.collate(model.train(training), one) for one in drawn]
    assert {len(batch.inputs.lengths) for batch in batches} == counts
    spaces = [6 - len(batch.inputs.lengths) for batch in batches]
    tokens = sum(map(len, rows["tokens"].to_pylist()))
    assert [batch.targets.lengths.sum() - tokens for batch in batches] == spaces
