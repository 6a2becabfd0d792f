"""CSV and TSV files, as records named by their header."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from surefoot.data import text
from surefoot.data.records import Record
from surefoot.data.sources import suffix
from surefoot.errors import BadExample
from surefoot.protocols import Chunk

SUFFIXES = (".csv", ".tsv")
_ESCAPED = re.compile(r'"[^"]*(?:""[^"]*)+"')

_Row = tuple[int, list[str]]


class Table(NamedTuple):
    names: list[str]
    rows: list[_Row]


def split(path: Path, fields: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
    """The header must name `fields`. A TSV file with just those columns may do without one."""
    tabbed = suffix(path) == ".tsv"
    header = next((line for line in text.lines(path) if line.strip()), "")
    quoted = {f'"{field.lower()}"' for field in fields} <= set(header.lower().split("\t"))
    rows = _tab_separated(path) if tabbed and not quoted else _with_quotes(path, header)
    if (first := next(rows, None)) is None:
        return
    names, some, characters = [name.strip() for name in first[1]], [], 0
    respelled = {field.lower(): field for field in (*fields, *optional) if field not in names}
    names = [respelled.get(name.lower(), name) for name in names]
    if missing := [field for field in fields if field not in names]:
        in_order = [*fields, *optional][: max(len(fields), len(names))]
        if not tabbed or len(names) != len(in_order) or _could_be_names(names):
            reason = (
                f"No column is called {' or '.join(missing)}. The first row has: "
                f"{', '.join(names):.200}. Add a header, or name the columns to read."
            )
            raise text.UnreadableFile(path, first[0], reason)
        names, some = in_order, [first]
    for row in rows:
        some.append(row)
        characters += sum(map(len, row[1])) + len(row[1])
        if characters >= text.CHUNK_CHARACTERS:
            yield Chunk(path, some[0][0], Table(names, some))
            some, characters = [], 0
    if some:
        yield Chunk(path, some[0][0], Table(names, some))


def records(chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
    names, rows = chunk.content
    for line, cells in rows:
        try:
            text.check_decoded("".join(cells))
            if len(cells) != len(names):
                raise BadExample(
                    "unreadable",
                    f"It has {len(cells)} columns, not {len(names)}. "
                    "Look for a separator inside a field, or a missing one.",
                )
            yield line, dict(zip(names, cells, strict=True))
        except BadExample as problem:
            yield line, problem


def _could_be_names(cells: list[str]) -> bool:
    """Such a header, or a title above one, is not taken for a row: the order may be any."""
    cells = [cell.strip('"') for cell in cells]
    usual = "source target src tgt input output text summary document article question answer"
    return any(cell.lower() in ("", *usual.split()) for cell in cells) or all(
        re.fullmatch(r"[a-z]{2}([-_]\w+)?", cell) for cell in cells
    )


def _tab_separated(path: Path) -> Iterator[_Row]:
    """Quotes are text, but for a field that was plainly quoted to escape its own."""
    for number, line in enumerate(text.lines(path), 1):
        if line.strip():
            cells = line.split("\t")
            yield (
                number,
                [c[1:-1].replace('""', '"') if _ESCAPED.fullmatch(c) else c for c in cells],
            )


def _with_quotes(path: Path, header: str) -> Iterator[_Row]:
    csv.field_size_limit(text.MAX_RECORD_CHARACTERS)
    with text.open_text(path) as file:
        # A spreadsheet writes semicolons where the comma is the decimal mark.
        reader = csv.reader(file, delimiter=max(",;\t", key=header.count), strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            reason = (
                f"The quotes from here on are not CSV's ({error}). Put a field that has "
                'quotes within quotes, and write each of its own as "".'
            )
            raise text.UnreadableFile(path, line, reason) from error
