"""Parallel text: two files whose lines correspond one to one.

A line that is blank in only one file is either an empty text, or a stray line that misaligns
everything below it. Real corpora have empty texts, so it is read as one unless the lines that
follow show a shift.
"""

import math
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from statistics import correlation

from surefoot.data.formats import slips, text
from surefoot.protocols import Chunk

_WINDOW_PAIRS = 64
_MIN_CORRELATION, _MIN_GAIN = 0.6, 4  # of line lengths; the gain is in standard errors

_Lengths = list[tuple[int, int]]


def split(first: Path, second: Path) -> Iterator[Chunk]:
    """Yield chunks that each hold a list of line pairs. Trailing blank lines are ignored."""
    for start, pairs in text.group_into_chunks(
        _pairs(first, second), lambda p: len(p[0]) + len(p[1]) + 2
    ):
        yield Chunk(first, start, pairs)


def find_slips(first: Path, second: Path) -> list[slips.Slip]:
    """Return the stretches in which the files are out of step, with no blank line to show it."""
    return slips.find(zip(text.lines(first), text.lines(second), strict=False))


def _pairs(first: Path, second: Path) -> Iterator[tuple[int, tuple[str, str]]]:
    """Yield the numbered pairs of lines, and refuse files that are misaligned."""
    window: _Lengths = []  # line lengths from `start`, a line that is blank in only one file
    start = offset = earliest = latest = last = 0
    for number, (one, other) in enumerate(zip_longest(text.lines(first), text.lines(second)), 1):
        if one is None or other is None:
            if (one or other or "").strip():
                raise _line_count_error(first, second, number)
            continue
        yield number, (one, other)
        lengths = len(one.strip()), len(other.strip())
        if not any(lengths):
            continue
        last = number
        if not all(lengths):
            offset += 1 if lengths[0] else -1
            earliest, latest, start = earliest or number, number, start if window else number
        elif not window:
            continue
        window.append(lengths)
        if len(window) == _WINDOW_PAIRS or not offset:
            if _aligns_better_without_blanks(window):
                raise _shifted_error(first, second, start)
            window = []
    # One file ends in a blank line that offsets the other's. That is a shift, whatever the lengths.
    if earliest and latest == last and not offset:
        raise _shifted_error(first, second, earliest)
    if _aligns_better_without_blanks(window):
        raise _shifted_error(first, second, start)


def _aligns_better_without_blanks(window: _Lengths) -> bool:
    """Return whether the line lengths correlate clearly better once blank lines are removed.

    A long sentence has a long translation, so lengths show which lines belong together.
    """
    with_blanks = [pair for pair in window if all(pair)]
    if len(with_blanks) < 4:
        return False
    without_blanks = list(
        zip(*(filter(None, side) for side in zip(*window, strict=True)), strict=False)
    )
    before, after = _length_correlation(with_blanks), _length_correlation(without_blanks)
    error = math.sqrt(2 / (len(with_blanks) - 3))
    return after > _MIN_CORRELATION and math.atanh(after) - math.atanh(before) > _MIN_GAIN * error


def _length_correlation(pairs: _Lengths) -> float:
    one, other = ([math.log(length) for length in side] for side in zip(*pairs, strict=True))
    varied = len(set(one)) > 1 and len(set(other)) > 1
    return min(max(correlation(one, other), 0), 0.999) if varied else 0


def _shifted_error(first: Path, second: Path, line: int) -> text.UnreadableFile:
    reason = (
        f"This line is blank in only one of this file and {second}, and the lines below seem "
        "shifted by it. Remove the blank lines that have no counterpart, or those pairs."
    )
    return text.UnreadableFile(first, line, reason)


def _line_count_error(first: Path, second: Path, line: int) -> text.UnreadableFile:
    (one, filled), (other, other_filled) = _count(first), _count(second)
    hint = "Give each line its counterpart on the same line of the other file."
    if filled == other_filled:
        hint = "They differ in their blank lines. Remove those that have no counterpart."
    elif found := find_slips(first, second):
        line, hint = found[0].first, f"{found[0].describe(second)} {hint}"
    reason = f"It has {one:,} lines, and {second} has {other:,}. {hint}"
    return text.UnreadableFile(first, line, reason)


def _count(path: Path) -> tuple[int, int]:
    """Return the numbers of lines and of non-blank lines in a file."""
    lines = filled = 0
    for line in text.lines(path):
        lines, filled = lines + 1, filled + bool(line.strip())
    return lines, filled
