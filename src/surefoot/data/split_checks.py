"""Checks of the usable rows: within a split, and of the dev set against the training set."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from surefoot.data.corpus import Corpus, Problem, problem
from surefoot.data.rows import ID, KEY, LINE
from surefoot.protocols import Reader, Rejected

_KEYS_AT_ONCE = 1 << 21


def doubtful_rows(
    split: str, corpus: Corpus, find: Callable[[pa.Table], Sequence[tuple[int, str, str]]]
) -> Iterator[Problem]:
    """Yield a problem for each row, code and message that `find` gives for a block of rows."""
    for file, rows in _blocks(corpus):
        yield from (_problem(split, file, rows, *doubt) for doubt in find(rows))


def labels_only_in_dev(train: Corpus, dev: Corpus, reader: Reader) -> Iterator[Problem]:
    """Yield a problem for each use of a label that the training set lacks."""
    unseen = pa.array(sorted(dev.labels.keys() - train.labels.keys()), pa.string())
    for file, rows in _blocks(dev) if len(unseen) else ():
        labels = reader.label_uses(rows)
        found = labels.filter(compute.is_in(labels["label"], unseen)).to_pydict()
        for row, label in dict.fromkeys(zip(found["row"], found["label"], strict=True)):
            message = (
                f"The label {label!r} is not in the training data, so it is never predicted. "
                "Check its spelling, or add training rows that have it."
            )
            yield _problem("dev", file, rows, row, "label-only-in-dev", message)


def rows_in_both(train: Corpus, dev: Corpus) -> Iterator[Problem]:
    """Yield a problem for each dev row that is also in the training set.

    Keys are compared one partition at a time, so memory does not grow with either corpus.
    """
    partitions = -(-dev.examples // _KEYS_AT_ONCE)
    for number in range(partitions):
        keys = np.concatenate([some[some % partitions == number] for some in _keys(dev)])
        keys.sort()
        shared = np.zeros(len(keys), bool)
        for some in _keys(train):
            shared[_find(keys, np.sort(some[some % partitions == number]))[1]] = True
        keys = keys[shared]
        for file, rows in _blocks(dev) if len(keys) else ():
            for row in _find(keys, rows[KEY].to_numpy())[0]:
                message = "It is in the training data too, which inflates the score. Remove one."
                yield _problem("dev", file, rows, row, "in-train-and-dev", message)


def _find(
    ordered: NDArray[np.uint64], keys: NDArray[np.uint64]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of the `keys` that are in `ordered`, and their indices in `ordered`."""
    positions = ordered.searchsorted(keys)
    hits = np.flatnonzero(positions < len(ordered))
    hits = hits[ordered[positions[hits]] == keys[hits]]
    return hits, positions[hits]


def _keys(corpus: Corpus) -> Iterator[NDArray[np.uint64]]:
    for entry in corpus.entries:
        yield from entry.keys()


def _blocks(corpus: Corpus) -> Iterator[tuple[str, pa.Table]]:
    for number, block in enumerate(corpus.blocks):
        yield corpus.entries[block["entry"]].file, corpus.read([number])


def _problem(split: str, file: str, rows: pa.Table, row: int, code: str, message: str) -> Problem:
    line, name = rows[LINE][row].as_py(), rows[ID][row].as_py()
    return problem(split, file, Rejected(line, code, message, name))
