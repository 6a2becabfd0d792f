"""Warnings about utterances that have a problem, but are still trained on or scored."""

import json
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pyarrow import compute

from surefoot.data.corpus import Corpus
from surefoot.data.rows import row_ids
from surefoot.errors import listed
from surefoot.events import Event, notice, row_location
from surefoot.tasks.speech.audio import decode
from surefoot.tasks.speech.features.augment import NoiseSource
from surefoot.tasks.speech.text.alignment import Alignment

_MAX_LISTED, _MAX_IN_MESSAGE = 1000, 3


def about_corpus(train: Corpus, alignment: Alignment, speeds: Sequence[float]) -> list[Event]:
    """Warn of utterances too dense to speed up, and of text that the units cannot encode."""
    fastest, dense, unknown = max(speeds), [], Counter[str]()
    for rows in train.scan():
        for parts in rows["unknown"].filter(compute.not_equal(rows["unknown"], "[]")).to_pylist():
            unknown.update(json.loads(parts))
        samples = [decode.length_at_speed(one, fastest) for one in rows["samples"].to_pylist()]
        frames = np.array([alignment.frames(one) for one in samples])
        # No transcript needs twice as many frames as it has tokens.
        for n in np.flatnonzero(frames < 2 * compute.list_value_length(rows["tokens"]).to_numpy()):
            if reason := alignment.why_unalignable(samples[n], rows["tokens"][n].as_py()):
                (row,) = row_ids(rows.slice(n, 1))
                dense.append(f"{row_location(train.problem('train', row, '', ''))}: {reason}")
    events = []
    if dense:
        message = (
            f"Utterances that cannot be aligned at speed {fastest:g} keep their own speed instead: "
            f"{len(dense):,}. {'. '.join(dense[:_MAX_IN_MESSAGE])}."
        )
        events.append(notice("too-dense-to-speed-up", message, utterances=dense[:_MAX_LISTED]))
    if unknown:
        message = (
            f"The units cannot encode {listed([repr(part) for part, _ in unknown.most_common()])}, "
            f"in {unknown.total():,} places. Those are trained as <unk> if there is one, or else "
            "dropped, and count as errors. Normalise the text, or change options.units."
        )
        events.append(notice("unknown-units", message, count=unknown.total()))
    return events


def about_test_set(data: Corpus, alignment: Alignment) -> list[Event]:
    """Warn of utterances that count in the error rates but have no loss."""
    problems = []
    for rows in data.scan():
        pairs = zip(rows["samples"].to_pylist(), rows["tokens"].to_pylist(), strict=True)
        for row, (samples, tokens) in zip(row_ids(rows), pairs, strict=True):
            reason = alignment.why_unalignable(samples, tokens) if tokens else "it has no tokens"
            if reason:
                problems.append(f"{row_location(data.problem('dev', row, '', ''))}: {reason}")
    message = (
        f"Utterances that {alignment.PROBLEM} count in the error rates, and not in the loss: "
        f"{len(problems):,}. {'. '.join(problems[:_MAX_IN_MESSAGE])}. Check their transcripts."
    )
    return [notice(alignment.CODE, message, utterances=problems[:_MAX_LISTED])] if problems else []


def about_noise(noises: NoiseSource) -> list[Event]:
    """Warn of noise recordings that cannot be used."""
    if not noises.patterns or not (problems := noises.survey()[1]):
        return []
    message = f"Some of options.noise is left out. {' '.join(problems[:_MAX_IN_MESSAGE])}"
    return [notice("bad-noise", message, faults=problems[:_MAX_LISTED])]
