"""Files of records: JSON Lines and Parquet."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from surefoot.data import text
from surefoot.data.sources import suffix
from surefoot.errors import BadExample
from surefoot.protocols import Chunk

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")
_PARQUET_ROWS = 4096

Record = dict[str, Any]


def split(path: Path) -> Iterator[Chunk]:
    if suffix(path) == ".parquet":
        yield from _parquet_chunks(path)
        return
    for chunk in text.chunks(path):
        if chunk.line == 1 and _is_one_document(chunk.content):
            reason = "This is one JSON document, not JSON Lines. Write one object on each line."
            raise text.UnreadableFile(path, 1, reason)
        yield chunk


def records(chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
    """Each record with its line or row number, or in its place the reason that there is none."""
    if isinstance(chunk.content, pa.RecordBatch):
        yield from enumerate(chunk.content.to_pylist(), chunk.line)
        return
    for number, line in text.numbered_lines(chunk.content, chunk.line):
        if line and not line.isspace():
            try:
                yield number, parse_line(line)
            except BadExample as problem:
                yield number, problem


def parse_line(line: str) -> Record:
    try:
        record = orjson.loads(line.lstrip("\ufeff"))  # `cat` leaves each file's byte-order mark
    except orjson.JSONDecodeError as error:
        text.check_decoded(line)
        message = f"Not JSON: {error.msg} at column {error.colno}. Write one object on each line."
        raise BadExample("unreadable", message) from error
    if not isinstance(record, dict):
        raise BadExample("unreadable", "Not a JSON object. Write one {...} on each line.")
    return record


def texts(record: Mapping[str, Any], field: str) -> list[str]:
    """A field of one string or several. `a.b` is inside `a`, and `b` may be in `translation`."""
    value: Any = record.get(field)
    for path in field.split("."), ["translation", field]:
        if value is None:
            value = record
            for key in path:
                value = value.get(key) if isinstance(value, Mapping) else None
    if value is None:
        has = ", ".join(name for name in record if record[name] is not None)
        raise BadExample("missing-field", f'It has no "{field}". Name one of its fields: {has}.')
    found = value if isinstance(value, list) else [value]
    if not all(isinstance(one, str) for one in found):
        message = f'"{field}" must be a string or a list of strings, not {value!r:.60}.'
        raise BadExample("wrong-type", message)
    return found


def looks_like_json(start: str) -> bool:
    return "".join(start[:4096].split()).startswith('{"')


def _is_one_document(content: str) -> bool:
    first, _, rest = content.strip().partition("\n")
    spread = first.strip() == "[" or (first.strip() == "{" and rest.lstrip().startswith('"'))
    return spread or (first.startswith("[{") and (not rest or first.rstrip().endswith(",")))


def _parquet_chunks(path: Path) -> Iterator[Chunk]:
    from pyarrow import parquet

    row = 1
    with text.open_bytes(path) as file:
        try:
            reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            for batch in reader.iter_batches(_PARQUET_ROWS, use_threads=False):
                yield Chunk(path, row, batch)
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            reason = f"Not readable as Parquet ({error}). Write the file again."
            raise text.UnreadableFile(path, row, reason) from error
