"""The one parallel pass over a user's files. This process cuts them up, and helpers parse."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from surefoot.data.cache import Cache, entry_name, file_identity
from surefoot.data.corpus import Corpus
from surefoot.data.entry import Entry, Packed, pack
from surefoot.data.text import UnreadableFile
from surefoot.errors import InputError
from surefoot.events import event
from surefoot.files import sha256
from surefoot.processes import Crew
from surefoot.protocols import Chunk, Parsed, Reader

# Raise it when this package would read any file differently. It retires every task's cached rows.
_VERSION = 2

_Piece = tuple[Path, Chunk | UnreadableFile | None]


def ingest(
    splits: Sequence[Sequence[Path]], make_reader: Callable[[], Reader], cache: Cache, workers: int
) -> tuple[list[Corpus], list[UnreadableFile]]:
    """Return a corpus for each list of files, and the files that could not be read at all.

    `make_reader` is sent to the helpers, so it must pickle.
    """
    reader = make_reader()
    key = reader.cache_key()

    def name_of(path: Path) -> str:
        return entry_name(_VERSION, key, *map(file_identity, [path, *reader.files_beside(path)]))

    names = {path: name_of(path) for split in splits for path in split}
    current = cache.current(names.values())
    found = {path: cache.find(current[name], str(path)) for path, name in names.items()}
    entries: dict[Path, Entry] = {path: entry for path, entry in found.items() if entry}
    missing = [path for path in names if path not in entries]
    unreadable: list[UnreadableFile] = []
    read = 0
    with Crew(workers) as crew:
        results = crew.map(partial(_parse, make_reader), _pieces(reader, missing))
        for done, (path, pieces) in enumerate(groupby(results, key=lambda result: result[0])):
            draft, failure = cache.draft(), None
            for _, piece in pieces:
                if isinstance(piece, UnreadableFile):
                    failure = failure or piece
                elif piece:
                    draft.append(piece)
                    read += int(piece.places["rows"].sum())
                    cache.listener(event("reading", done=done, files=len(missing), examples=read))
            if failure:
                unreadable.append(failure)
                continue
            draft.finish("+".join(map(sha256, [path, *reader.files_beside(path)])))
            if names[path] != name_of(path):
                raise InputError(f"{path} changed while it was read. Run again once it is written.")
            entries[path] = cache.publish(draft, names[path], str(path))
    if missing:
        cache.trim()
    cache.listener(event("cached", files=len(names), reused=len(names) - len(missing)))
    corpora = [Corpus.of([entries[path] for path in split if path in entries]) for split in splits]
    return corpora, unreadable


def pack_rows(reader: Reader, parsed: Parsed) -> Packed:
    counts = reader.label_uses(parsed.rows)["label"].value_counts() if len(parsed.rows) else []
    return pack(
        parsed, Counter({item["values"].as_py(): item["counts"].as_py() for item in counts})
    )


def _pieces(reader: Reader, paths: list[Path]) -> Iterator[_Piece]:
    for path in paths:
        empty = True
        try:
            for chunk in reader.split_file(path):
                empty = False
                yield path, chunk
        except UnreadableFile as failure:
            if failure.path != path:  # one that is read beside it
                failure = UnreadableFile(path, failure.line, str(failure))
            yield path, failure
        if empty:
            yield path, None


def _parse(
    make_reader: Callable[[], Reader], piece: _Piece
) -> tuple[Path, Packed | UnreadableFile | None]:
    path, chunk = piece
    if not isinstance(chunk, Chunk):
        return path, chunk
    reader = make_reader()
    try:
        return path, pack_rows(reader, reader.read_chunk(chunk))
    except UnreadableFile as failure:
        return path, failure
