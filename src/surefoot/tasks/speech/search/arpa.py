"""A word n-gram language model with back-off, read from an ARPA file."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from surefoot.data.formats import text
from surefoot.errors import InputError

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
Words = tuple[int, ...]
Entry = tuple[list[str], float, float]
"""The words of an n-gram, its log10 probability, and its log10 back-off weight."""
_KENLM_BINARY = b"mmap lm "


class NgramModel:
    """Holds 16 bytes for each n-gram: a 64-bit hash of its words, and its two weights."""

    def __init__(self, path: Path, spell: Callable[[str], str]) -> None:
        """`spell` writes a word as the recogniser does. If two become one, the likelier counts."""
        self.ids: dict[str, int] = {}
        self.order, keys, weights = 0, array("q"), array("f")

        @cache
        def id_of(word: str) -> int:
            word = word.lower() if word.lower() in (START, END, UNKNOWN) else spell(word)
            return self.ids.setdefault(word, len(self.ids))

        for words, probability, back_off in _entries(path):
            keys.append(hash(tuple(map(id_of, words))))
            weights.extend((probability, back_off))
            self.order = max(self.order, len(words))
        hashes, pairs = np.asarray(keys), np.asarray(weights).reshape(-1, 2)
        order = np.lexsort((-pairs[:, 0], hashes))
        self._keys, self._weights = hashes[order], pairs[order]

    def log_probability(self, history: Words, word: int) -> float | None:
        """Return the natural logarithm of the word's probability, or None if it is not listed."""
        back_off = 0.0
        for start in range(len(history) + 1):
            if found := self._find((*history[start:], word)):
                return (back_off + found[0]) * math.log(10)
            back_off += (self._find(history[start:]) or (0, 0))[1]
        return None

    def after(self, history: Words, word: int) -> Words:
        """Return the history that the next word depends on."""
        return (*history, word)[max(0, len(history) + 2 - self.order) :]

    def _find(self, words: Words) -> list[float] | None:
        place = self._keys.searchsorted(key := hash(words))
        is_listed = place < len(self._keys) and self._keys[place] == key
        return self._weights[place].tolist() if is_listed else None


def _entries(path: Path) -> Iterator[Entry]:
    with text.open_bytes(path) as file:
        if file.read(len(_KENLM_BINARY)) == _KENLM_BINARY:
            raise InputError(
                f"{path} is a KenLM binary. Give the ARPA file that it was built from."
            )
    lines = enumerate(map(str.strip, text.lines(path)), 1)
    if not any(line == "\\data\\" for _, line in lines):
        raise InputError(f"{path} has no \\data\\ line. Give a language model in ARPA format.")
    declared, found, order = Counter[int](), Counter[int](), 0
    for number, line in lines:
        if line == "\\end\\":
            break
        if line.startswith("\\") and (section := re.fullmatch(r"\\(\d+)-grams:", line)):
            order = int(section[1])
        elif not order and (count := re.fullmatch(r"ngram\s+(\d+)\s*=\s*(\d+)", line)):
            declared[int(count[1])] = int(count[2])
        elif line:
            found[order] += 1
            yield _entry(line, order, f"{path}:{number}")
    if found != declared or not found:
        raise InputError(
            f"{path} declares {declared.total():,} n-grams, and has {found.total():,}. "
            "Copy it again, or correct the counts under \\data\\."
        )


def _entry(line: str, order: int, where: str) -> Entry:
    first, *rest = re.split(r"[ \t]+", line)  # other spaces may be inside a word
    try:
        probability, (back_off,) = float(first), map(float, rest[order:] or "0")
        if 0 < order <= len(rest) and probability < math.inf and back_off < math.inf:
            return rest[:order], max(probability, -99), max(back_off, -99)
    except ValueError:
        pass
    raise InputError(
        f"{where}: {line!r:.60} is no {order}-gram. Write a log probability, the words, and "
        "perhaps a back-off weight."
    )
