"""Finding and reading lists of utterances, in any of their formats. No audio is opened here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surefoot.data import records
from surefoot.data.records import Record
from surefoot.data.sources import expand
from surefoot.errors import BadExample
from surefoot.protocols import Chunk
from surefoot.tasks.speech.audio import Clip


@dataclass(frozen=True)
class Manifests:
    audio_root: str | None = None
    features: bool = True

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        return expand(patterns, records.SUFFIXES)

    def files_beside(self, path: Path) -> list[Path]:
        return []

    def split_file(self, path: Path) -> Iterator[Chunk]:
        return records.split(path)

    def records(self, chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
        for line, row in records.records(chunk):
            if not isinstance(row, BadExample):
                clip = self.clip_of(row, chunk.path.parent)
                row = {"id": row.get("id"), "text": row.get("text"), "clip": clip}
            yield line, row

    def clip_of(self, given: str | Mapping[str, Any], folder: Path) -> Clip:
        row = {"audio": given} if isinstance(given, str) else given
        path = str((folder / row["audio"]).absolute())
        return Clip(path, row.get("start", 0), row.get("duration"), row.get("channel"))

    def everything(
        self, patterns: Iterable[str]
    ) -> Iterator[tuple[Path, int, Record | BadExample]]:
        for path in self.find_files(patterns):
            for chunk in self.split_file(path):
                yield from ((path, *row) for row in self.records(chunk))
