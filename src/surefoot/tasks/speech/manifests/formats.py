"""Which format a file is in, by its content, and its rows as it has them."""

import json
import re
from itertools import count, islice
from pathlib import Path
from types import ModuleType

from surefoot.data import records, tables, text
from surefoot.data.records import Record
from surefoot.data.sources import suffix
from surefoot.errors import BadExample
from surefoot.tasks.speech.manifests import common_voice, deepspeech, kaldi, native, nemo
from surefoot.tasks.speech.manifests.fields import Rows

FLAT: dict[str, ModuleType] = {
    "native": native,
    "nemo": nemo,
    "deepspeech": deepspeech,
    "common-voice": common_voice,
}
"""The formats whose rows stand alone. Each is known by its first column, the audio's path."""

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def kind_of(path: Path) -> str | None:
    """A key of `FLAT`, kaldi, cuts, recordings or supervisions. None if it cannot be told."""
    if kaldi.is_part(path):
        return "kaldi"
    try:
        if not holds_objects(path):
            names = _header(path)
            return next((kind for kind, one in FLAT.items() if one.COLUMNS[0] in names), None)
        first = (row for _, row in islice(objects(path), 100) if isinstance(row, dict))
        return next(filter(None, map(kind_of_row, first)), None)
    except text.UnreadableFile:  # it is reported when it is read
        return None


def kind_of_row(row: Record) -> str | None:
    if str(row.get("type")).endswith("Cut") or "supervisions" in row:
        return "cuts"
    if "sources" in row and "sampling_rate" in row:
        return "recordings"
    flat = (kind for kind, one in FLAT.items() if row.get(one.COLUMNS[0]) is not None)
    supervises = "recording_id" in row and "storage_type" not in row
    return next(flat, "supervisions" if supervises else None)


def holds_objects(path: Path) -> bool:
    return suffix(path) in records.SUFFIXES or re.match(r'(\[\s*)?\{\s*"', _head(path)) is not None


def objects(path: Path) -> Rows:
    """Of JSON Lines, Parquet or a JSON array."""
    if suffix(path) != ".parquet" and re.match(r"\[\s*[{\]]", _head(path)):
        yield from _array(path)
    else:
        for chunk in records.split(path):
            yield from records.records(chunk)


def table(path: Path, kind: str | None) -> Rows:
    if kind is None and suffix(path) != ".tsv":  # which may be a path and a text, with no header
        if not (head := _head(path)):
            return
        first = head.partition("\n")[0]
        reason = (
            f"This is no list of utterances that Surefoot knows: it starts {first!r:.100}. Name "
            'JSON Lines of {"audio": ..., "text": ...}, or a format in docs/speech-data.md.'
        )
        raise text.UnreadableFile(path, 1, reason)
    if kind and suffix(path) == ".tsv" and len(_header(path)) > 1 and "\t" not in _head(path):
        reason = "Its columns are not separated by tabs. Save it with tabs, or name it .csv."
        raise text.UnreadableFile(path, 1, reason)
    columns = FLAT[kind or "native"].COLUMNS
    needed = 1 if kind else 2
    for chunk in tables.split(path, columns[:needed], columns[needed:] if kind else ()):
        yield from tables.records(chunk)


def paths(path: Path) -> Rows:
    """Of a text file that names an audio file on each line."""
    for number, line in enumerate(text.lines(path), 1):
        try:
            text.check_decoded(line)
        except BadExample as problem:
            yield number, problem
        else:
            if line.strip():
                yield number, {"audio": line}


def _head(path: Path) -> str:
    with text.open_text(path) as file:
        return file.read(4096).lstrip()


def _header(path: Path) -> list[str]:
    cells = re.split("[,;\t]", _head(path).partition("\n")[0])
    return [cell.strip(' "').lower() for cell in cells]


def _array(path: Path) -> Rows:
    """One item at a time, numbered from 1."""
    decode = json.JSONDecoder().raw_decode
    with text.open_text(path) as file:
        held, at = file.read(text.CHUNK_CHARACTERS).lstrip(), 1
        for number in count(1):
            while True:
                between = _BETWEEN_ITEMS.match(held, at)
                at = between.end() if between else at
                if held.startswith("]", at):
                    if held[at + 1 :].strip() or file.read(4096).strip():
                        reason = "More follows the JSON array. Give each array its own file."
                        raise text.UnreadableFile(path, number, reason)
                    return
                try:
                    item, end = decode(held, at)
                    break
                except json.JSONDecodeError as error:
                    more = file.read(text.CHUNK_CHARACTERS)
                    if not more or len(held) > text.MAX_RECORD_CHARACTERS:
                        reason = f"This item of the array is not JSON ({error.msg}). Mend it."
                        raise text.UnreadableFile(path, number, reason) from error
                    held, at = held[at:] + more, 0
            try:
                text.check_decoded(held[at:end])
                if not isinstance(item, dict):
                    raise BadExample("unreadable", "Not a JSON object. Remove it from the array.")
            except BadExample as problem:
                item = problem
            yield number, item
            at = end
