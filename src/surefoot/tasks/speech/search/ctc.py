"""Greedy and prefix beam search for CTC. They take logits [frames, vocabulary]. Needs no torch."""

import math
from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import BIASED_CANDIDATES, Bias, Search, Tokens

_PRUNE_BELOW_BEST = 20  # skip tokens this far below a frame's best log-probability
_LARGEST_BONUS = 300  # its exponential must be a float


def ctc_search(blank: int, beam: int, bias: Bias | None = None) -> Search[Any]:
    return _Greedy(blank) if beam == 1 else _PrefixBeam(blank, beam, bias)


def collapse(path: list[int], blank: int) -> Tokens:
    """Merge repeated tokens, then drop blanks."""
    return tuple(token for token, _ in groupby(path) if token != blank)


class _Greedy(Search[int]):
    """In place of a score, its hypothesis has the best token of the last frame."""

    def __init__(self, blank: int) -> None:
        super().__init__(blank, 1)
        self._blank = blank

    def advance(self, frames: NDArray[np.float32]) -> None:
        ((tokens, last),) = self.hypotheses.items()
        path = [last, *frames.argmax(1).tolist()]
        self._keep({tokens + collapse(path, self._blank)[last != self._blank :]: path[-1]})


class _PrefixBeam(Search[list[float]]):
    """A prefix has two probabilities: of its paths that end in a blank, and of the others."""

    def __init__(self, blank: int, beam: int, bias: Bias | None) -> None:
        super().__init__([1, 0], 1, bias)
        self._blank, self._beam = blank, beam
        self._candidates = max(beam + 1, BIASED_CANDIDATES if bias else 0)

    def advance(self, frames: NDArray[np.float32]) -> None:
        tokens = np.argsort(-frames, axis=1, kind="stable")[:, : self._candidates]
        values = np.take_along_axis(frames, tokens, 1).astype(np.float64)
        for row, choices in zip(values.tolist(), tokens.tolist(), strict=True):
            extended: dict[Tokens, list[float]] = defaultdict(lambda: [0, 0])
            for score, token in zip(row, choices, strict=True):
                if score < row[0] - _PRUNE_BELOW_BEST:
                    break
                self._extend(extended, token, math.exp(score - row[0]))  # a common factor is free
            best = self._pruned(extended, self._beam)
            scale = sum(next(iter(best.values())))
            self._keep({prefix: [one / scale for one in pair] for prefix, pair in best.items()})

    def _extend(self, extended: dict[Tokens, list[float]], token: int, probability: float) -> None:
        for prefix, (p_blank, p_token) in self.hypotheses.items():
            if token == self._blank:
                extended[prefix][0] += (p_blank + p_token) * probability
                continue
            if prefix[-1:] == (token,):
                extended[prefix][1] += p_token * probability
                p_token = 0
            bonus = max(-_LARGEST_BONUS, min(_LARGEST_BONUS, self._bonus(prefix, token)))
            extended[*prefix, token][1] += (p_blank + p_token) * probability * math.exp(bonus)

    def _log(self, score: list[float]) -> float:
        return math.log(total) if (total := sum(score)) else -math.inf
