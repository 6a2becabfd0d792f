"""The sorted table that a TensorFlow `.index` file is: LevelDB's, with a CRC32C for each block."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from surefoot.foreign.reader import Damaged, opened, read_at

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER = 48


def is_table(file: Path) -> bool:
    size = file.stat().st_size if file.is_file() else 0
    return size >= _FOOTER and read_at(file, size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def read_table(file: Path) -> dict[bytes, bytes]:
    with opened(file) as stream:
        if not is_table(file):
            raise Damaged(file, "is cut short, or is not a TensorFlow index")
        stream.seek(-_FOOTER, io.SEEK_END)
        footer = io.BytesIO(stream.read())
        try:
            _block(file, stream, footer)  # the table's own metadata, which TensorFlow leaves empty
            blocks = _rows(_block(file, stream, footer))
            if any(footer.read()[: -len(_MAGIC)]):
                raise ValueError("its footer is not padded with zeros")
            return {
                key: value
                for _, place in blocks
                for key, value in _rows(_block(file, stream, io.BytesIO(place)))
            }
        except (ValueError, EOFError) as error:
            raise Damaged(file, f"is garbled ({error})") from error


def varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise EOFError("it ends within a number")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("a number is too long")


def masked(crc: int) -> int:
    """A CRC as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(file: Path, stream: BinaryIO, place: BinaryIO) -> bytes:
    start, size = varint(place), varint(place)
    if start + size + 5 > file.stat().st_size:
        raise ValueError("a block lies outside it")
    stream.seek(start)
    block, stored = stream.read(size + 1), int.from_bytes(stream.read(4), "little")
    if masked(google_crc32c.value(block)) != stored:
        raise Damaged(file, "does not match its checksum")
    if not block[-1]:
        return block[:-1]
    import pyarrow

    return bytes(pyarrow.decompress(block[:-1], varint(io.BytesIO(block)), "snappy"))


def _rows(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A key is stored as the length that it shares with the one before, and the rest."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, rest, size = varint(stream), varint(stream), varint(stream)
        key = key[:shared] + stream.read(rest)
        yield key, stream.read(size)
