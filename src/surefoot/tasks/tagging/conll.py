"""CoNLL and IOB files: a token to a line in columns, or a sentence to a line as `word|tag`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from surefoot.data import text
from surefoot.data.records import Record
from surefoot.errors import BadExample
from surefoot.protocols import Chunk
from surefoot.tasks.tagging.schemes import OUTSIDE, has_prefix

SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio", ".bilou", ".tsv", ".txt")
_SAMPLE_LINES = 20_000
_SPACES = re.compile("[ \t]+")
_TEXT = "# text = "
_HEADER = re.compile(r"(tokens?|words?|form)\W.*\b(tags?|labels?|ner|ner_tags?)", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """How one file is laid out. Columns count from 0."""

    separator: str
    """A tab; a space, for any run of blanks; or "|", for a sentence on each line."""
    columns: int = 0
    token: int = 0
    tag: int = -1

    def cells(self, line: str) -> list[str]:
        if self.separator == "\t" and "\t" in line.strip():
            return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
        return _SPACES.split(line.strip(" \t"))

    def is_note(self, line: str) -> bool:
        """A comment or a document mark. A line that starts with # may instead be a hashtag."""
        if not line.startswith("#"):
            return line.startswith("-DOCSTART-")
        if self.separator == "|":
            return "|" not in line
        if self.token or (self.separator == "\t" and line.startswith("# ") and "\t" not in line):
            return True
        cells = self.cells(line)
        return cells[0] == "#" and (len(cells) != self.columns or "=" in cells[1:])


def split(path: Path, token_column: int | None, tag_column: int | None) -> Iterator[Chunk]:
    layout = sniff(path, token_column, tag_column)
    for chunk in text.chunks(path, paragraphs=layout.separator != "|"):
        yield chunk._replace(content=(layout, chunk.content))


def sniff(path: Path, token_column: int | None, tag_column: int | None) -> Layout:
    """Work out the layout from the start of the file. The given columns count from 1."""
    with text.open_text(path) as file:
        head = islice(iter(lambda: file.readline(1 << 20), ""), _SAMPLE_LINES)
        lines = [line.rstrip("\n") for line in head if line.strip()]
    lines = [line for line in lines if not line.startswith(("#", "-DOCSTART-"))] or lines
    if not lines:
        return Layout("\t")
    if 2 * sum(all("|" in item for item in line.split()) for line in lines) > len(lines):
        return Layout("|")
    layout = Layout("\t" if 2 * sum("\t" in line.strip() for line in lines) > len(lines) else " ")
    table = [layout.cells(line) for line in lines]
    width, fitting = Counter(map(len, table)).most_common(1)[0]
    if width < 2 or 2 * fitting < len(table):
        raise text.UnreadableFile(
            path,
            1,
            "No tags found. Expected a token and its tag on each line with a tab or spaces between "
            "them, word|tag items, or JSON Lines.",
        )
    if max(token_column or 0, tag_column or 0) > width:
        reason = f"It has {width} columns. Lower options.token_column or options.tag_column."
        raise text.UnreadableFile(path, 1, reason)
    columns = list(zip(*(cells for cells in table if len(cells) == width), strict=True))
    numbered = width > 2 and sum(cell[:1].isdigit() for cell in columns[0]) > 0.9 * fitting
    token = token_column - 1 if token_column else int(numbered)
    tag = tag_column - 1 if tag_column else _tag_column(path, columns, token)
    return replace(layout, columns=width, token=token, tag=tag)


def _tag_column(path: Path, columns: list[tuple[str, ...]], token: int) -> int:
    """The last column of prefixed tags (CoNLL-2003 has chunks before entities), or the only one."""
    others = range(token + 1, len(columns))
    tagged = [
        number
        for number in others
        if sum(cell == OUTSIDE or has_prefix(cell) for cell in columns[number])
        > len(columns[number]) / 2
    ]
    if len(tagged) > 1 and token:
        names = [{cell[2:] for cell in columns[number] if has_prefix(cell)} for number in tagged]
        if names[-1] <= names[-2]:  # nested entities, as in GermEval: the outer level is first
            return tagged[-2]
    if tagged or len(others) == 1:
        return (tagged or others)[-1]
    reason = (
        f"Cannot tell which of its {len(columns)} columns has the tags. Set options.tag_column."
    )
    raise text.UnreadableFile(path, 1, reason)


def records(chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
    """Each sentence with its first line, or the first line that spoils it with the reason."""
    layout, content = chunk.content
    lines = ((n, line.lstrip("\ufeff")) for n, line in text.numbered_lines(content, chunk.line))
    if layout.separator == "|":
        sentences = ([numbered] for numbered in lines if numbered[1].strip())
    else:
        runs = groupby(lines, key=lambda numbered: bool(numbered[1].strip()))
        sentences = (list(run) for filled, run in runs if filled)
    for sentence in sentences:
        yield from _sentence(layout, sentence)


def _sentence(
    layout: Layout, lines: list[tuple[int, str]]
) -> Iterator[tuple[int, Record | BadExample]]:
    pairs: list[tuple[str, str]] = []
    raw, first = None, 0
    for number, line in lines:
        if layout.is_note(line):
            if line.startswith(_TEXT):
                raw = line.removeprefix(_TEXT)
        elif number > 1 or not _HEADER.fullmatch(line.strip()):
            first = first or number
            try:
                text.check_decoded(line)
                pairs += _pairs(layout, line)
            except BadExample as problem:
                yield number, problem
                return
    if pairs:
        tokens, tags = map(list, zip(*pairs, strict=True))
        yield first, {"tokens": tokens, "tags": tags, "text": raw}


def _pairs(layout: Layout, line: str) -> list[tuple[str, str]]:
    if layout.separator == "|":
        items = line.split()
        if bad := next((item for item in items if "|" not in item), None):
            raise BadExample("length-mismatch", f"{bad!r} has no tag. Write it as word|tag.")
        bars = min(2, *(item.count("|") for item in items))  # any more belong to the word
        return [(parts[0], parts[-1]) for parts in (item.rsplit("|", bars) for item in items)]
    cells = layout.cells(line)
    if len(cells) != layout.columns:
        raise BadExample(
            "length-mismatch",
            f"{len(cells)} columns where the file has {layout.columns}: {line!r:.60}. "
            "Give each token its tag, and leave a blank line between sentences.",
        )
    return [(cells[layout.token], cells[layout.tag])]
