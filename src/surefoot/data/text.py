"""The input layer under every reader: compression, encodings, line ends, chunks and limits."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar, cast

from surefoot.data.sources import spelled
from surefoot.errors import BadExample, InputError
from surefoot.protocols import Chunk

STDIN = Path("<stdin>")
CHUNK_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 26
MAX_DEPTH = 100
# Text packs about 4 to 1, and one row repeated for ever about 400 to 1.
MAX_RATIO, _ANY_RATIO_BYTES = 500, 1 << 24

_READ_BYTES = _HEAD_BYTES = 1 << 20
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_NOT_TEXT = {
    rb"\x1f\x8b": "gzip data in a pipe, or inside gzip data. Unpack it",
    rb"\xfd7zXZ": "xz data. Unpack it, or pack it with gzip",
    rb"BZh\d1AY&SY": "bzip2 data. Unpack it, or pack it with gzip",
    rb"\x28\xb5\x2f\xfd": "Zstandard data. Unpack it, or pack it with gzip",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a zip archive or a workbook. Unpack it, or save it as CSV",
    rb"PAR1\x15": "Parquet. End its name in .parquet",
    rb"\{\\rtf1": "rich text. Save it as plain text",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_LINE_END, _BLANK_LINE = re.compile(r"\n"), re.compile(r"\n[^\S\n]*\n")

_Item = TypeVar("_Item")


class UnreadableFile(InputError):
    """A whole file cannot be used, as opposed to one of its rows."""

    def __init__(self, path: Path, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path, self.line, self.reason = path, line, printable(reason)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, plain or gzipped whatever its name."""
    try:
        name = spelled(str(path))
        with nullcontext(sys.stdin.buffer) if path == STDIN else open(name, "rb") as opened:
            file = cast(io.BufferedReader, opened)
            zipped = file.seekable() and file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        reason = f"The gzip data is damaged or cut short ({error}). Copy the file again."
        raise UnreadableFile(path, 1, reason) from error
    except OSError as error:
        raise UnreadableFile(path, 1, f"{error.strerror or error}. Check the file.") from error


def blocks(path: Path) -> Iterator[bytes]:
    """A file's bytes, unpacked. Of a pipe, each line comes as soon as it is there."""
    with open_bytes(path) as opened:
        file, unpacked = cast(io.BufferedReader, opened), 0
        read, block = file.read if file.seekable() else file.read1, b""
        # The first block tells the encoding and the line ends, so it must not be a scrap.
        while b"\n" not in block and len(block) < _HEAD_BYTES and (more := read(_HEAD_BYTES)):
            block += more
        while block:
            unpacked += len(block)
            if isinstance(opened, gzip.GzipFile):
                check_ratio(path, cast(IO[bytes], opened.fileobj).tell(), unpacked)
            yield block
            block = read(_READ_BYTES)


def read_bytes(path: Path, most: int) -> bytes:
    found, size = [], 0
    for block in blocks(path):
        found.append(block)
        if (size := size + len(block)) > most:
            raise too_large(path, f"{most:,} bytes")
    return b"".join(found)


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """For a look at the start of a file. `pieces` reads all of one."""
    with open_bytes(path) as file:
        encoding = _encoding_of(file.read(1024), path)
        file.seek(0)
        with _decoding(path), io.TextIOWrapper(file, encoding, "surrogateescape") as text:
            yield text


def head(path: Path) -> str:
    """Enough of a file to tell its format."""
    with open_text(path) as file:
        return file.read(1 << 16)


def pieces(path: Path, *, prose: bool = False) -> Iterator[str]:
    """A file's text, cut anywhere. Lines end in "\\n", and bad bytes wait for `check_decoded`.

    In `prose` a stray carriage return ends no line, as for `wc`, unless the file has no others.
    """
    texts = _decoded(path)
    first, held = next(texts), ""
    strays = prose and ("\n" in first.rstrip() or "\r" not in first.rstrip())
    for text in chain([first], texts):
        text, held = held + text, ""
        if "\r" in text:
            end = len(text.removesuffix("\r").removesuffix("\r"))
            # Twice, since Windows turns a "\r\n" that is written as text into "\r\r\n".
            text, held = text[:end].replace("\r\n", "\n").replace("\r\n", "\n"), text[end:]
            text = text if strays else text.replace("\r", "\n")
        yield text
    yield "\n" * len(held)


def arriving(path: Path, *, prose: bool = False) -> Iterator[Chunk]:
    """Whole lines, as many as there are without waiting."""
    held: list[str] = []
    line, size = 1, 0
    for piece in pieces(path, prose=prose):
        whole, newline, rest = piece.rpartition("\n")
        if size + len(piece.partition("\n")[0]) > MAX_RECORD_CHARACTERS:
            raise too_long(path, line, "line")
        if newline:
            yield Chunk(path, line, _without_marks("".join([*held, whole, newline])))
            held, size, line = [], 0, line + piece.count("\n")
        held.append(rest)
        size += len(rest)
    if last := _without_marks("".join(held)):
        yield Chunk(path, line, f"{last}\n")


def chunks(path: Path, *, paragraphs: bool = False) -> Iterator[Chunk]:
    """Cut a text file after a line end or, with `paragraphs`, only after a blank line.

    The cuts depend on the text alone, so a file gives the same batches however it was saved.
    """
    ending, held, line = _BLANK_LINE if paragraphs else _LINE_END, "", 1
    for chunk in arriving(path):
        searched = len(held) - 1
        held += chunk.content
        while end := ending.search(held, max(CHUNK_CHARACTERS, searched)):
            text, held, searched = held[: end.end()], held[end.end() :], 0
            yield Chunk(path, line, text)
            line += text.count("\n")
        if len(held) > CHUNK_CHARACTERS + MAX_RECORD_CHARACTERS:
            start = line + held.count("\n", 0, CHUNK_CHARACTERS)
            raise too_long(path, start, "sentence with no blank line")
    if held:
        yield Chunk(path, line, held)


def gathered(
    numbered: Iterable[tuple[int, _Item]], size: Callable[[_Item], int]
) -> Iterator[tuple[int, list[_Item]]]:
    """A chunk's worth of items at a time, with the number of the first."""
    some: list[_Item] = []
    start = characters = 0
    for number, item in numbered:
        start = start or number
        some.append(item)
        if (characters := characters + size(item)) >= CHUNK_CHARACTERS:
            yield start, some
            some, start, characters = [], 0, 0
    if some:
        yield start, some


def lines(path: Path, *, prose: bool = True) -> Iterator[str]:
    return chain.from_iterable(split_lines(one.content) for one in arriving(path, prose=prose))


def checked_lines(path: Path) -> Iterator[tuple[int, str | BadExample]]:
    """Each line with its number, or in its place the reason that it is not text."""
    return enumerate(map(checked, lines(path)), 1)


def read(path: Path, most: int) -> str:
    """All of a file that is of no use in part, and may have `most` characters."""
    found, size = [], 0
    for piece in pieces(path):
        found.append(piece)
        if (size := size + len(piece)) > most:
            raise too_large(path, f"{most:,} characters")
    whole = _without_marks("".join(found))
    if not is_decoded(whole):
        for number, line in enumerate(map(checked, whole.split("\n")), 1):
            if isinstance(line, BadExample):
                raise UnreadableFile(path, number, line.message)
    return whole


def split_lines(text: str) -> list[str]:
    # Not `splitlines`, which also breaks at separators that can stand inside a sentence.
    return text.removesuffix("\n").split("\n")


def is_decoded(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not _UNDECODED.search(text))


def check_decoded(text: str) -> None:
    """No encoding is guessed: the bytes of Windows-1252 are text in every other code page too."""
    if "\0" in text:
        message = "It has NUL bytes: this part is UTF-16, or damaged. Save it all as UTF-8."
        raise BadExample("encoding", message)
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        raise BadExample(
            "encoding",
            f"Byte 0x{ord(bad[0]) - 0xDC00:02x} is not UTF-8; the file may be Windows-1252. "
            "Save it as UTF-8.",
        )


def checked(line: str) -> str | BadExample:
    try:
        check_decoded(line)
    except BadExample as problem:
        return problem
    return line


def printable(text: str) -> str:
    """With a question mark for each bad byte."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def check_ratio(path: Path, packed: int, unpacked: int) -> None:
    if unpacked > max(_ANY_RATIO_BYTES, MAX_RATIO * packed):
        reason = (
            f"It unpacks to over {MAX_RATIO} times its size, as no real data does. "
            "If it is what you meant, save it without compression."
        )
        raise UnreadableFile(path, 1, reason)


def too_long(path: Path, line: int, kind: str) -> UnreadableFile:
    reason = f"A {kind} from here on is over {MAX_RECORD_CHARACTERS:,} characters. Split it."
    return UnreadableFile(path, line, reason)


def too_large(path: Path, limit: str) -> UnreadableFile:
    reason = f"It is over {limit}, the most for such a file. Check that it is the right one."
    return UnreadableFile(path, 1, reason)


def _decoded(path: Path) -> Iterator[str]:
    source = blocks(path)
    first = next(source, b"")
    decoder = codecs.getincrementaldecoder(_encoding_of(first[:1024], path))("surrogateescape")
    with _decoding(path):
        yield from map(decoder.decode, chain([first], source))
        yield decoder.decode(b"", final=True)


def _encoding_of(head: bytes, path: Path) -> str:
    """UTF-8, unless a byte-order mark says not."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for signature, what in _NOT_TEXT.items():
        if re.match(signature, head):
            raise UnreadableFile(path, 1, f"This is {what}.")
    if head.count(0) > len(head) // 100:
        reason = "This is binary data, or UTF-16 with no byte-order mark. Save it as UTF-8 text."
        raise UnreadableFile(path, 1, reason)
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else "utf-8"


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        reason = f"Its {error.encoding} text is damaged ({error.reason}). Save it again as UTF-8."
        raise UnreadableFile(path, 1, reason) from error


def _without_marks(text: str) -> str:
    """`cat` leaves each file's byte-order mark at the start of a line."""
    return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
