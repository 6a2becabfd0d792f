"""CoNLL and IOB files: a token to a line in columns, or a sentence to a line as `word|tag`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise
from pathlib import Path

from surefoot.data import text
from surefoot.data.records import Record
from surefoot.errors import BadExample
from surefoot.protocols import Chunk
from surefoot.tasks.tagging.schemes import OUTSIDE, UNKNOWN, has_prefix

SUFFIXES = (".conll", ".conllu", ".conll03", ".iob", ".iob2", ".bio", ".bilou", ".tsv", ".txt")
_SAMPLE_LINES = 20_000
_SPACES = re.compile("[ \t]+")
_TEXT = "# text = "
_HEADER = re.compile(r"(?=.*\b(tokens?|words?|form)\b).*\b(tags?|labels?|ner|ner_tags?)\b.*", re.I)
_PHRASES = frozenset("NP VP PP ADJP ADVP SBAR PRT CONJP INTJ LST UCP NC VC PC".split())


@dataclass(frozen=True)
class Layout:
    """How one file is laid out. Columns count from 0."""

    separator: str
    """A tab; a space, for any run of blanks; or "|", for a sentence on each line."""
    columns: int = 0
    token: int = 0
    tag: int = -1
    prefixed: bool = False
    """Whether its tags are mostly like B-LOC, so that a bare word among them is no label."""

    def cells(self, line: str) -> list[str]:
        if self.separator == "\t" and "\t" in line.strip():
            return [cell.strip(" ") for cell in line.rstrip(" \t").split("\t")]
        return _SPACES.split(line.strip(" \t"))

    def is_header(self, line: str) -> bool:
        tagged = self.separator == "|" or any(map(_is_tag, self.cells(line)))
        return not tagged and bool(_HEADER.fullmatch(line.strip()))

    def is_note(self, line: str) -> bool:
        """A comment or a document mark. A line that starts with # may instead be a hashtag."""
        if not line.startswith("#"):
            return line.startswith("-DOCSTART-")
        if self.separator == "|":
            return "|" not in line
        if self.separator == "\t" and line.startswith("# ") and "\t" not in line:
            return True
        cells = self.cells(line)
        if self.token:
            return len(cells) != self.columns or not _is_tag(cells[self.tag])
        return cells[0] == "#" and (len(cells) != self.columns or "=" in cells[1:])


def split(path: Path, layout: Layout) -> Iterator[Chunk]:
    for chunk in text.chunks(path, paragraphs=layout.separator != "|"):
        yield chunk._replace(content=(layout, chunk.content))


def sniff(path: Path, token_column: int | None, tag_column: int | None, tagged: bool) -> Layout:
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
    if (tagged and width < 2) or 2 * fitting < len(table):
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
    token = token_column - 1 if token_column else _token_column(path, columns)
    tag = tag_column - 1 if tag_column else _tag_column(path, columns, token) if tagged else token
    labels = [cell for cell in columns[tag] if cell not in (OUTSIDE, UNKNOWN)]
    prefixed = tagged and 2 * sum(map(has_prefix, labels)) > len(labels)
    return replace(layout, columns=width, token=token, tag=tag, prefixed=prefixed)


def _token_column(path: Path, columns: list[tuple[str, ...]]) -> int:
    """The first column that is not a number for the token or a name for its sentence."""
    for number, column in enumerate(columns):
        if _holds_tags(column) and len(column) > 2:
            break
        numbers = sum(cell[:1].isdigit() for cell in column) > 0.9 * len(column)
        repeats = sum(a == b for a, b in pairwise(column)) > 0.4 * len(column)
        if number >= len(columns) - 2 or not (numbers or repeats):
            return number
    reason = "Tags stand where tokens were expected. Set options.token_column and .tag_column."
    raise text.UnreadableFile(path, 1, reason)


def _tag_column(path: Path, columns: list[tuple[str, ...]], token: int) -> int:
    others = list(range(token + 1, len(columns)))
    found = [number for number in others if _holds_tags(columns[number])]
    names = {n: {cell[2:] for cell in columns[n] if has_prefix(cell)} for n in found}
    found = [n for n in found if not names[n] & _PHRASES] or found  # CoNLL-2003 has chunks too
    found = [n for n in found if names[n]] or found[-1:] or others
    if len(found) == 1 or (names and token):  # numbered and nested: the outer level is first
        return found[0]
    reason = (
        f"Cannot tell which of its {len(columns)} columns has the tags. Set options.tag_column."
    )
    raise text.UnreadableFile(path, 1, reason)


def _holds_tags(column: tuple[str, ...]) -> bool:
    return 2 * sum(map(_is_tag, column)) > len(column)


def _is_tag(cell: str) -> bool:
    return cell == OUTSIDE or has_prefix(cell)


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
        elif number > 1 or not layout.is_header(line):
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
    if layout.prefixed and cells[layout.tag] != UNKNOWN and not _is_tag(cells[layout.tag]):
        raise BadExample(
            "bad-tag",
            f"{cells[layout.tag]!r} has no prefix, unlike the file's other tags: {line!r:.60}. "
            "Correct the tag, or remove the line if it is a title.",
        )
    return [(cells[layout.token], cells[layout.tag])]
