"""Finding and reading lists of utterances, in any of their formats. No audio is opened here."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from surefoot.data import records
from surefoot.data.records import Record, Rows
from surefoot.data.sources import suffix
from surefoot.data.tables import SUFFIXES as TABLES
from surefoot.errors import BadExample
from surefoot.protocols import Chunk
from surefoot.tasks.speech.clips import Clip
from surefoot.tasks.speech.manifests import finding, formats, kaldi, lhotse
from surefoot.tasks.speech.manifests.fields import Places, named

_CHUNK_UTTERANCES = 256


@dataclass(frozen=True)
class Manifests:
    """Its records are `{"id": str | None, "text": str | None, "clip": Clip}`."""

    audio_root: str | None = None
    """The first folder in which a relative path is looked for."""
    features: bool = True
    """Whether a Lhotse cut's stored filterbanks are read in place of its recording."""

    def __post_init__(self) -> None:
        if self.audio_root:  # the repr keys the cache, so it must not depend on the working folder
            root = os.path.abspath(os.path.expanduser(self.audio_root))
            object.__setattr__(self, "audio_root", root)

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        """A Kaldi folder's `text` stands for it, and supervisions for their recordings too."""
        return finding.find(patterns, audio=False)

    def files_beside(self, path: Path) -> list[Path]:
        kind = formats.kind_of(path)
        if kind == "kaldi":
            return kaldi.files(path.parent)[1:]
        return [finding.recordings_of(path)] if kind == "supervisions" else []

    def split_file(self, path: Path) -> Iterator[Chunk]:
        kind = formats.kind_of(path)
        return _chunks(path, kind, _rows(path, kind))

    def records(self, chunk: Chunk) -> Rows:
        kind, rows = chunk.content
        places = Places(chunk.path.parent, self.audio_root)
        for line, row in rows:
            try:
                yield line, row if isinstance(row, BadExample) else self._record(kind, row, places)
            except BadExample as problem:
                yield line, named(problem, row.get("id"))

    def clip_of(self, given: str | Mapping[str, Any], folder: Path) -> Clip:
        """Of a path, or of a native or NeMo record."""
        row = dict(given) if isinstance(given, Mapping) else {"audio": _as_text(given)}
        clip: Clip = self._record(None, row, Places(folder, self.audio_root))["clip"]
        return clip

    def everything(
        self, patterns: Iterable[str]
    ) -> Iterator[tuple[Path, int, Record | BadExample]]:
        """The records of manifests, and also of audio files, their folders and lists of them."""
        for path in finding.find(patterns, audio=True):
            if suffix(path) in finding.AUDIO:
                yield path, 1, {"id": None, "text": None, "clip": Clip(str(path.absolute()))}
                continue
            kind = formats.kind_of(path)
            is_list = not (kind or suffix(path) in TABLES or records.is_in(path))
            for chunk in _chunks(path, kind, formats.paths(path) if is_list else _rows(path, kind)):
                yield from ((path, line, record) for line, record in self.records(chunk))

    def _record(self, kind: str | None, row: Record, places: Places) -> Record:
        if kind == "kaldi":
            return kaldi.utterance(row, places)
        if kind in ("cuts", "recordings", "supervisions"):
            return lhotse.utterance(row, places, self.features)
        own = formats.FLAT.get(formats.kind_of_row(row) or "") or formats.FLAT[kind or "native"]
        record: Record = own.utterance(row, places)
        return record


def _as_text(path: object) -> object:
    return str(path) if isinstance(path, Path) else path


def _rows(path: Path, kind: str | None) -> Rows:
    if kind == "kaldi":
        yield from kaldi.rows(path)
    elif not records.is_in(path):
        yield from formats.table(path, kind)
    elif kind == "cuts":
        yield from lhotse.cuts(records.read(path))
    elif kind == "recordings":
        yield from lhotse.recordings(records.read(path))
    elif kind == "supervisions":
        recordings = finding.recordings_of(path)
        yield from lhotse.supervisions(records.read(path), recordings)
    else:
        yield from records.read(path)


def _chunks(path: Path, kind: str | None, rows: Rows) -> Iterator[Chunk]:
    while some := list(islice(rows, _CHUNK_UTTERANCES)):
        yield Chunk(path, some[0][0], (kind, some))
