"""Viterbi alignment: the frames at which a model most likely emits given tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


class Emission(NamedTuple):
    token: int
    start: int
    end: int
    """Encoder frames. `end` is exclusive."""
    probability: float
    """The token's highest probability in them."""


def align_ctc(logs: Floats, tokens: Sequence[int], blank: int) -> list[Emission]:
    """logs: log-probabilities, [frames, vocabulary]. The tokens must fit in the frames."""
    states = np.full(2 * len(tokens) + 1, blank)
    states[1::2] = tokens
    may_skip = np.r_[False, False, states[2:] != states[:-2]][: len(states)]
    best, moves = np.r_[0, np.full(len(states) - 1, -np.inf)], []
    for frame in logs[:, states]:
        before = np.r_[-np.inf, -np.inf, best]
        choices = np.stack([best, before[1:-1], np.where(may_skip, before[:-2], -np.inf)])
        moves.append(choices.argmax(0))
        best = choices.max(0) + frame
    path = [len(states) - 1 - int(best[::-1][:2].argmax())]
    for move in moves[:0:-1]:
        path.append(path[-1] - move[path[-1]])
    edges = np.searchsorted(path[::-1], np.arange(1, len(states))).reshape(-1, 2).tolist()
    return [
        Emission(token, start, end, float(np.exp(logs[start:end, token].max())))
        for token, (start, end) in zip(tokens, edges, strict=True)
    ]


def align_transducer(
    blanks: Floats, labels: Floats, tokens: Sequence[int], monotonic: bool
) -> list[Emission]:
    """blanks: [tokens + 1, frames], and labels: [tokens, frames], are log-probabilities.

    Row `n` follows the first `n` tokens. In a monotonic model, a token also takes up its frame.
    """
    frames = blanks.shape[1]
    waited = np.pad(blanks.cumsum(1, np.float64), ((0, 0), (1, 0)))
    arrival, gains = np.r_[0, np.full(frames, -np.inf)], []  # of reaching each frame in this row
    for row in range(len(tokens) + 1):
        gains.append(arrival - waited[row])
        if row < len(tokens):
            emitted = (np.maximum.accumulate(gains[-1]) + waited[row])[:-1] + labels[row]
            arrival = np.r_[-np.inf, emitted] if monotonic else np.r_[emitted, -np.inf]
    found, frame = [], frames
    for row in reversed(range(len(tokens))):
        frame = int(gains[row + 1][: frame + 1].argmax()) - monotonic
        found.append(Emission(tokens[row], frame, frame + 1, float(np.exp(labels[row, frame]))))
    return found[::-1]
