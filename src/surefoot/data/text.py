"""The input layer under every reader: compression, encodings, line ends and chunks."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from surefoot.errors import BadExample, InputError
from surefoot.protocols import Chunk

CHUNK_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 26

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")


class UnreadableFile(InputError):
    """A whole file cannot be used, as opposed to one of its rows."""

    def __init__(self, path: Path, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path, self.line, self.reason = path, line, reason

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, plain or gzipped whatever its name."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        reason = f"The gzip data is damaged or cut short ({error}). Copy the file again."
        raise UnreadableFile(path, 1, reason) from error
    except OSError as error:
        raise UnreadableFile(path, 1, f"{error.strerror or error}. Check the file.") from error


def encoding_of(head: bytes, path: Path) -> str:
    """The encoding of a text that starts with `head`: UTF-8, unless a byte-order mark says not."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) // 100:
        reason = "This is binary data, or UTF-16 with no byte-order mark. Save it as UTF-8 text."
        raise UnreadableFile(path, 1, reason)
    return "utf-8-sig"


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    """Open a text file. Every line end reads as "\\n", and bad bytes wait for `check_decoded`."""
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(1024), path)
        file.seek(0)
        with decoding(path), io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
            yield text


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        reason = f"Its {error.encoding} text is damaged ({error.reason}). Save it again as UTF-8."
        raise UnreadableFile(path, 1, reason) from error


def too_long(path: Path, line: int, kind: str) -> UnreadableFile:
    reason = f"A {kind} from here on is over {MAX_RECORD_CHARACTERS:,} characters. Split it."
    return UnreadableFile(path, line, reason)


def check_decoded(text: str) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        raise BadExample(
            "encoding",
            f"Byte 0x{ord(bad[0]) - 0xDC00:02x} is not UTF-8; the file may be Windows-1252. "
            "Save it as UTF-8.",
        )


def chunks(path: Path, *, paragraphs: bool = False) -> Iterator[Chunk]:
    """Cut a text file after a line end or, with `paragraphs`, only after a blank line."""
    with open_text(path) as file:
        line = 1
        while text := file.read(CHUNK_CHARACTERS):
            parts, room = [text], MAX_RECORD_CHARACTERS
            while rest := file.readline(room):
                parts.append(rest)
                room -= len(rest)
                if not room:
                    kind = "sentence with no blank line" if paragraphs else "line"
                    raise too_long(path, line + text.count("\n"), kind)
                if not paragraphs or (len(parts) > 2 and rest.isspace()):
                    break
            text = "".join(parts)
            yield Chunk(path, line, text)
            line += text.count("\n")


def lines(path: Path) -> Iterator[str]:
    """As `wc` counts them: a stray carriage return ends no line, unless the file has no others."""
    with open_text(path, "") as file:
        newline = "\n" if "\n" in file.read(CHUNK_CHARACTERS) else None
    with open_text(path, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS), ""), 1):
            if len(line) == MAX_RECORD_CHARACTERS:
                raise too_long(path, number, "line")
            yield line.rstrip("\r\n").lstrip("\ufeff")  # `cat` leaves each file's byte-order mark


def numbered_lines(text: str, first: int) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also breaks at separators that can stand inside a sentence.
    return enumerate(text.split("\n"), first)
