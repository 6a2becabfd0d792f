"""Joining a batch's utterances end to end, in training.

A model that has only met single utterances learns to stop after one. It then drops words from a
stream or a long recording, most of all with a transducer.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.text.tokenizer import Units

_MOST_UTTERANCES, _MOST_FRAMES, _MOST_PADDING = 3, 2000, 1 / 6


class Utterance(NamedTuple):
    views: list[Samples]
    tokens: list[int]


def joined(utterances: list[Utterance], units: Units, random: Generator) -> list[Utterance]:
    """Return the utterances in groups of a random size, which may be one.

    A group can be aligned if its members can: subsampling loses its frames only once, which leaves
    one to spare at each joint.
    """
    count, longest = len(utterances), max(len(one.views[0]) for one in utterances)
    sizes = [
        size
        for size in range(2, _MOST_UTTERANCES + 1)
        if size * longest <= _MOST_FRAMES and -count % size <= _MOST_PADDING * count
    ]
    size = int(random.choice([1, *sizes]))
    return [_as_one(utterances[n : n + size], units) for n in range(0, count, size)]


def _as_one(group: list[Utterance], units: Units) -> Utterance:
    views = [np.concatenate(parts) for parts in zip(*(one.views for one in group), strict=True)]
    return Utterance(views, reduce(units.joined, (one.tokens for one in group)))
