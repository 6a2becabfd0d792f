"""One file's place in the cache: compressed blocks of rows, their index, and what was rejected."""

import hashlib
import json
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from surefoot.data.rows import KEY, sizes
from surefoot.errors import GaveUp
from surefoot.files import naming
from surefoot.protocols import FILTERED, Parsed, Rejected

# Small enough that a few megabytes of blocks sample a whole corpus, large enough to read quickly.
BLOCK_BYTES = 64 << 10

BLOCK = np.dtype(
    [
        ("entry", "<i4"),
        ("rows", "<i4"),
        ("offset", "<i8"),
        ("stored", "<u4"),
        ("bytes", "<u4"),
        ("crc", "<u4"),
        ("units", "<f8"),
    ]
)
_BLOCKS, _INDEX, _KEYS, _REJECTED, _ABOUT = "blocks", "index", "keys", "rejected", "entry.json"
_DEPENDS = "depends"


class CacheDamaged(GaveUp):
    """A cache entry no longer matches its checksum. It has been removed."""


class Packed(NamedTuple):
    """A chunk's rows, ready to append to an entry."""

    blocks: bytes
    places: NDArray[np.void]
    keys: bytes
    rejected: list[Rejected]
    labels: Counter[str]


def pack(parsed: Parsed, labels: Counter[str]) -> Packed:
    rows = parsed.rows
    count = min(len(rows), -(-rows.nbytes // BLOCK_BYTES))
    edges = np.linspace(0, len(rows), count + 1).astype(int)
    index, blocks = np.zeros(count, BLOCK), bytearray()
    for number in range(count):
        block = rows[edges[number] : edges[number + 1]]
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, block.schema) as stream:
            stream.write_table(block)
        plain = sink.getvalue()
        stored = pa.compress(plain, "zstd", asbytes=True)
        place = len(blocks), len(stored), len(plain)
        index[number] = 0, len(block), *place, zlib.crc32(stored), sizes(block).sum()
        blocks += stored
    return Packed(bytes(blocks), index, rows[KEY].to_numpy().tobytes(), parsed.rejected, labels)


class EntryWriter:
    """Fills a draft folder, which the cache publishes once `finish` has described it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lengths = dict.fromkeys((_BLOCKS, _INDEX, _KEYS, _REJECTED, _DEPENDS), 0)
        self._checksums = dict.fromkeys((_INDEX, _KEYS, _REJECTED, _DEPENDS), 0)
        self._labels: Counter[str] = Counter()
        self._rejected = self._filtered = 0
        self._state, self._left_out = hashlib.sha256(), hashlib.sha256()
        folder.mkdir()
        for name in self._lengths:
            (folder / name).touch()

    def append(self, packed: Packed) -> None:
        packed.places["offset"] += self._lengths[_BLOCKS]
        needs = dict.fromkeys(name for row in packed.rejected for name in row.depends_on)
        for name in needs:
            self._state.update(_state(name))
        self._left_out.update(b"".join(b"%d " % r.line for r in packed.rejected if r.depends_on))
        parts = {
            _BLOCKS: packed.blocks,
            _INDEX: packed.places.tobytes(),
            _KEYS: packed.keys,
            _REJECTED: "".join(json.dumps(row[:4]) + "\n" for row in packed.rejected).encode(),
            _DEPENDS: "".join(json.dumps(name) + "\n" for name in needs).encode(),
        }
        for name, content in parts.items():
            with naming(self.folder), (self.folder / name).open("ab") as file:
                self._lengths[name] += file.write(content)
        for name, checksum in self._checksums.items():
            self._checksums[name] = zlib.crc32(parts[name], checksum)
        self._labels += packed.labels
        self._rejected += len(packed.rejected)
        self._filtered += sum(row.code == FILTERED for row in packed.rejected)

    @property
    def state(self) -> str | None:
        """Of the other files that its rejections depend on, as they were. See `state_now`."""
        return self._state.hexdigest()[:32] if self._lengths[_DEPENDS] else None

    def finish(self, digest: str) -> None:
        if self.state:  # the same file now stands for other rows when those files are mended
            digest += f"-{self._left_out.hexdigest()}"
        about = {
            "digest": digest,
            "labels": self._labels,
            "rejected": self._rejected,
            "filtered": self._filtered,
            "lengths": self._lengths,
            "checksums": self._checksums,
        }
        checksum = zlib.crc32(json.dumps(about).encode())
        with naming(self.folder):
            (self.folder / _ABOUT).write_text(json.dumps([checksum, about]), encoding="utf-8")


class Entry:
    """A published entry. `file` is the source's name as the user gave it."""

    def __init__(self, folder: Path, file: str) -> None:
        self.folder, self.file = folder, file
        try:
            checksum, about = json.loads((folder / _ABOUT).read_bytes())
            whole = checksum == zlib.crc32(json.dumps(about).encode()) and all(
                (folder / name).stat().st_size == size for name, size in about["lengths"].items()
            )
        except (OSError, ValueError, TypeError) as error:
            raise self._discard() from error
        if not whole or any(_crc(folder / n) != crc for n, crc in about["checksums"].items()):
            raise self._discard()
        self.digest: str = about["digest"]
        self.labels: Counter[str] = Counter(about["labels"])
        self.rejected: int = about["rejected"]
        self.filtered: int = about.get("filtered", 0)

    def index(self) -> NDArray[np.void]:
        return np.fromfile(self.folder / _INDEX, BLOCK)

    def read(self, block: np.void) -> pa.Table:
        # Read, not mapped: mapped pages would count as this process's memory, and only grow.
        try:
            with (self.folder / _BLOCKS).open("rb", buffering=0) as file:
                file.seek(int(block["offset"]))
                stored = file.read(int(block["stored"]))
        except FileNotFoundError as error:
            raise self._discard() from error
        if zlib.crc32(stored) != block["crc"]:
            raise self._discard()
        return pa.ipc.open_stream(pa.decompress(stored, int(block["bytes"]), "zstd")).read_all()

    def keys(self) -> Iterator[NDArray[np.uint64]]:
        """The key of each row, in order, a bounded number at a time."""
        with (self.folder / _KEYS).open("rb") as file:
            while content := file.read(1 << 20):
                yield np.frombuffer(content, "<u8")

    def rejections(self) -> Iterator[Rejected]:
        with (self.folder / _REJECTED).open(encoding="utf-8") as file:
            yield from (Rejected(*json.loads(line)) for line in file)

    def _discard(self) -> CacheDamaged:
        shutil.rmtree(self.folder, ignore_errors=True)  # another worker may be removing it too
        return CacheDamaged(
            f"The cached copy of {self.file} was damaged and has been removed. "
            f"If this happens again, check the disk that holds {self.folder.parent}."
        )


def state_now(folder: Path) -> str | None:
    """What `EntryWriter.state` would be today. None if the entry is gone or damaged."""
    state = hashlib.sha256()
    try:
        with (folder / _DEPENDS).open(encoding="utf-8") as file:
            for line in file:
                state.update(_state(str(json.loads(line))))
    except (OSError, ValueError):
        return None
    return state.hexdigest()[:32]


def _state(name: str) -> bytes:
    """A relative name is looked up from the working folder, and a bare one as a program too."""
    state: list[object] = [name, None if os.path.dirname(name) else shutil.which(name)]
    if os.path.exists(name):
        status = os.stat(name)
        state += status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ascii(state).encode()


def _crc(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while content := file.read(1 << 20):
            checksum = zlib.crc32(content, checksum)
    return checksum
