"""Inputs to predict on, as they arrive."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from surefoot.data import records, text
from surefoot.data.sources import suffix
from surefoot.errors import BadExample

Inputs = list[tuple[int, Any]]
"""Line numbers, each with a string, a record, or the `BadExample` that says why there is none."""

_READ_BYTES = 1 << 16
STDIN = Path("<stdin>")


def read_inputs(path: Path) -> Iterator[Inputs]:
    """JSON Lines and Parquet give records. Any other file is a text on each line."""
    if suffix(path) in records.SUFFIXES:
        return (list(records.records(chunk)) for chunk in records.split(path))
    return _text_or_records(path)


def _text_or_records(path: Path) -> Iterator[Inputs]:
    number, is_json = 1, None
    for lines in _arriving_lines(path):
        if is_json is None and (first := next(filter(str.strip, lines), None)):
            is_json = records.looks_like_json(first)
        parse = records.parse_line if is_json else _as_text
        inputs: Inputs = []
        for place, line in enumerate(lines, number):
            try:
                if not is_json or line.strip():
                    inputs.append((place, parse(line)))
            except BadExample as problem:
                inputs.append((place, problem))
        number += len(lines)
        yield inputs


def _as_text(line: str) -> str:
    text.check_decoded(line)
    return line


def _arriving_lines(path: Path) -> Iterator[list[str]]:
    """Whole lines without waiting for more, so that a pipe gets each answer at once."""
    with nullcontext(sys.stdin.buffer) if path == STDIN else text.open_bytes(path) as source:
        read = cast(io.BufferedReader, source).read1
        data, rest = read(_READ_BYTES), ""
        encoding = text.encoding_of(data[:1024], path)
        decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        with text.decoding(path):
            while data:
                *lines, rest = (rest + newlines.decode(data)).split("\n")
                if len(rest) > text.MAX_RECORD_CHARACTERS:
                    raise text.too_long(path, 1, "line")
                yield lines
                data = read(_READ_BYTES)
            if rest := rest + newlines.decode(b"", final=True):
                yield [rest.removesuffix("\n")]
