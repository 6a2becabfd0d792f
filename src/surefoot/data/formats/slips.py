"""Finding where two line-aligned files have slipped out of step.

A long sentence has a long translation. A stretch has slipped if its lines' lengths fit those of
the other file a few lines away, and do not fit those beside them. Where lengths say nothing, as
with summaries, nothing is found.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_BLOCK, _OVERLAP, _MIN_LINES = 50_000, 1000, 30
_MAX_OFFSET = 32
_SHORT = 4  # characters, added to each length: the ratios of very short lines mean little
_TIGHTNESS, _FREE_TRANSLATIONS = 0.4, 0.1  # the spread of true ratios, as a fraction of chance's
_COST_PER_LINE, _MIN_EVIDENCE = 0.15, 25  # in nats
_MIN_SPREAD = 0.4  # of lengths, over the block's. Neighbours in a sorted file are all alike
_MIN_CORRELATION, _MIN_GAIN = 0.5, 6  # the gain is in standard errors


class Slip(NamedTuple):
    first: int
    last: int
    """Lines of the first file, from 1."""
    offset: int
    """How many lines further down the other file has the counterpart of line `first`."""

    def describe(self, other: object) -> str:
        lines = f"{abs(self.offset)} line{'s' * (abs(self.offset) > 1)}"
        return (
            f"From about line {self.first:,} to {self.last:,}, it is out of step with {other}, "
            f"whose counterparts are {lines} {'later' if self.offset > 0 else 'earlier'}."
        )


def find(pairs: Iterable[tuple[str, str]]) -> list[Slip]:
    """Return the slipped stretches, in order. It holds the lengths of one block of lines."""
    lengths = ((len(one.strip()), len(other.strip())) for one, other in pairs)
    block, start, found = np.empty((0, 2)), 1, list[Slip]()
    while new := list(islice(lengths, _BLOCK)):
        start += max(0, len(block) - _OVERLAP)
        block = np.concatenate([block[-_OVERLAP:], new])
        found += [Slip(start + a, start + b - 1, offset) for a, b, offset in _in_block(block)]
    merged: list[Slip] = []
    for slip in sorted(found):
        if merged and slip.first <= merged[-1].last + _MIN_LINES:
            merged[-1] = merged[-1]._replace(last=max(merged[-1].last, slip.last))
        else:
            merged.append(slip)
    return merged


def _in_block(lengths: Floats) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and offset of each stretch."""
    if lengths.all(1).sum() < _MIN_LINES:
        return
    x, y = np.log(np.where(lengths, lengths + _SHORT, np.nan)).T
    x, y = x - np.nanmean(x), y - np.nanmean(y)
    if not min(np.nanvar(x), np.nanvar(y)) > 1e-6:
        return
    x, y = x / np.nanstd(x), y / np.nanstd(y)
    in_step = _fit(x - y)
    for offset in range(-_MAX_OFFSET, _MAX_OFFSET + 1):
        shifted = np.roll(y, -offset)
        gains = _fit(x - shifted) - in_step - _COST_PER_LINE
        for start, end in _best_runs(gains):
            before, after = (_correlation(x[start:end], one[start:end]) for one in (y, shifted))
            gain = (math.atanh(after) - math.atanh(before)) * math.sqrt((end - start - 3) / 2)
            if after > _MIN_CORRELATION > before and gain > _MIN_GAIN:
                yield start, end, offset


def _fit(differences: Floats) -> Floats:
    """Return the log-odds that lines are translations, from their standardised log lengths."""
    excess = (1 / _TIGHTNESS**2 - 1) / 4  # by chance, a difference has a variance of 2
    odds = np.exp(-excess * differences**2) / _TIGHTNESS
    return np.nan_to_num(np.log((1 - _FREE_TRANSLATIONS) * odds + _FREE_TRANSLATIONS))


def _best_runs(gains: Floats) -> Iterator[tuple[int, int]]:
    """Yield the run with the largest sum, and so on to either side, while the sum is evidence."""
    todo = [(0, len(gains))]
    while todo:
        low, high = todo.pop()
        sums = np.concatenate([[0], gains[low:high].cumsum()])
        end = int((sums - np.minimum.accumulate(sums)).argmax())
        start = int(sums[: end + 1].argmin())
        if sums[end] - sums[start] > _MIN_EVIDENCE:
            yield low + start, low + end
            todo += [(low, low + start), (low + end, high)]


def _correlation(x: Floats, y: Floats) -> float:
    """Correlate the changes from line to line. A trend, as in a sorted file, fits any offset."""
    x, y = (one[np.isfinite(x + y)] for one in (x, y))
    x, y = (np.diff(one) / math.sqrt(2) for one in (x, y))
    if len(x) < _MIN_LINES or min(x.std(), y.std()) < _MIN_SPREAD:
        return 0
    return min(max(float(np.corrcoef(x, y)[0, 1]), 0), 0.999)
