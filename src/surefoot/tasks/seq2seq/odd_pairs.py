"""Pairs that are usable, and probably not translations: copies, and wild ratios of length."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from surefoot.tasks.data_format import Doubt

_USUAL_COPIES = 0.2, 0.8  # between these shares, as in grammar correction, a copy is right
_MIN_COPIED_TOKENS = 5  # a name or a number is the same in both languages
_MIN_RATIO, _MIN_DEVIATIONS = 2.5, 6
_SHORT = 2  # tokens, added to each length: the ratios of very short texts mean little


def finder(sample: pa.Table, prefix: int) -> Callable[[pa.Table], list[Doubt]]:
    """Return what finds the odd pairs of a table, given a sample of the corpus.

    `prefix` is the number of tokens that are put before each source.
    """
    ratios = _log_ratios(sample, prefix)
    usual = np.median(ratios)
    deviation = 1.4826 * np.median(abs(ratios - usual))  # the standard one, from the median one
    furthest = max(np.log(_MIN_RATIO), _MIN_DEVIATIONS * deviation)
    share = (len(_copies(sample, prefix)) - 1) / len(sample)
    copies_are_odd = not _USUAL_COPIES[0] < share < _USUAL_COPIES[1]

    def find(rows: pa.Table) -> list[Doubt]:
        message = "Its source and target are the same text. Translate it, or remove the pair."
        copies = _copies(rows, prefix) if copies_are_odd else []
        doubts = [Doubt(row, "identical-sides", message) for row in copies]
        for row in np.flatnonzero(abs(_log_ratios(rows, prefix) - usual) > furthest).tolist():
            message = (
                f"Its source has {len(rows['source'][row]) - prefix} tokens and its target "
                f"{len(rows['target'][row])}, where a target usually has {np.exp(usual):.2f} "
                "times as many as its source. Check that they belong together."
            )
            doubts.append(Doubt(row, "length-ratio", message))
        return sorted(doubts)

    return find


def _log_ratios(rows: pa.Table, prefix: int) -> NDArray[np.float64]:
    source, target = (compute.list_value_length(rows[s]).to_numpy() for s in ("source", "target"))
    return np.log((target + _SHORT) / np.maximum(source - prefix + _SHORT, 1))  # type: ignore[no-any-return]


def _copies(rows: pa.Table, prefix: int) -> list[int]:
    """Compare all but the first and last tokens, which may be language codes."""
    return [
        row
        for row in np.flatnonzero(_log_ratios(rows, prefix) == 0).tolist()
        if len(target := rows["target"][row].as_py()) > _MIN_COPIED_TOKENS
        if rows["source"][row].as_py()[prefix + 1 : -1] == target[1:-1]
    ]
