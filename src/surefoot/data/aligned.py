"""Two text files whose lines belong together, one to one."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from surefoot.data import text
from surefoot.protocols import Chunk


def split(first: Path, second: Path) -> Iterator[Chunk]:
    """Chunks of `first`, each a list of pairs of lines. Blank lines at the end do not count."""
    pairs: list[tuple[str, str]] = []
    start, characters = 1, 0
    both = zip_longest(text.lines(first), text.lines(second))
    for number, (one, other) in enumerate(both, 1):
        if one is None or other is None:
            if (one or other or "").strip():
                raise _unequal(first, second, number)
            continue
        pairs.append((one, other))
        characters += len(one) + len(other) + 2
        if characters >= text.CHUNK_CHARACTERS:
            yield Chunk(first, start, pairs)
            pairs, start, characters = [], number + 1, 0
    if pairs:
        yield Chunk(first, start, pairs)


def _unequal(first: Path, second: Path, line: int) -> text.UnreadableFile:
    one, other = (sum(1 for _ in text.lines(path)) for path in (first, second))
    reason = (
        f"It has {one:,} lines, and {second} has {other:,}. "
        "Give each line its counterpart on the same line of the other file."
    )
    return text.UnreadableFile(first, line, reason)
