"""The layer under every text format: compression, encodings, line ends, chunks and limits."""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import IO, TypeVar, cast

import webencodings
from xopen import xopen

from surefoot.data import options
from surefoot.data.paths import on_disk_spelling
from surefoot.errors import InputError
from surefoot.protocols import Chunk
from surefoot.remote.urls import origin

STDIN = Path("<stdin>")
CHUNK_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 26
MAX_DEPTH = 100
# Text compresses about 4 to 1, and one endlessly repeated row about 400 to 1.
MAX_RATIO, _ANY_RATIO_BYTES = 500, 1 << 24

UNDECODED = "\ufdd0"
"""A Unicode noncharacter that replaces undecodable bytes, only in the text of a legacy run."""
_BAD_BYTE = "\udcff"  # a lone surrogate, which valid text never has
_NOT_TEXT = re.compile(f"([\0{_BAD_BYTE}])")
codecs.register_error("surefoot", lambda error: (_BAD_BYTE, cast(UnicodeDecodeError, error).end))

_READ_BYTES = 1 << 20
_HEAD_CHARACTERS = 1 << 16
# Parsing a row takes up to 100 bytes a character, and one row may have half of the memory.
_MEMORY_PER_CHARACTER = 200
_LINE_END, _BLANK_LINE = re.compile(r"\n"), re.compile(r"\n[^\S\n]*\n")

_heads: ContextVar[dict[Path, str]] = ContextVar("heads")
_Item = TypeVar("_Item")


class UnreadableFile(InputError):
    """An entire file cannot be used, as opposed to one of its rows."""

    def __init__(self, path: Path, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path, self.line, self.reason = path, line, printable(reason)

    def __str__(self) -> str:
        return f"{origin(str(self.path))}:{self.line}: {self.reason}"


def longest_record() -> int:
    """Return the most characters that a line, row or sentence may have, given `memory.limit`."""
    memory = options.current().memory or sys.maxsize
    return min(MAX_RECORD_CHARACTERS, max(CHUNK_CHARACTERS, memory // _MEMORY_PER_CHARACTER))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and decompress it if it is gzip, xz, bzip2 or Zstandard, whatever its name."""
    with _opened(path) as (_, file):
        yield file


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Yield the file as it is stored, and decompressed."""
    stored = file = None
    try:
        with (
            nullcontext() if path == STDIN else open(on_disk_spelling(str(path)), "rb", 0) as named
        ):
            # Given no name, xopen detects by content. A browser may decompress but keep ".gz".
            stored = open(named.fileno(), "rb", closefd=False) if named else sys.stdin.buffer  # noqa: SIM115
            file = xopen(stored, "rb", threads=0)
            if isinstance(file, lzma.LZMAFile | bz2.BZ2File):
                # Python silently treats a corrupt later stream as the end of the file.
                vars(file)["_buffer"].raw._trailing_error = ()
            yield stored, file
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own
        if file is not None and file is not stored:
            reason = f"Its compressed data is damaged or truncated ({error}). Copy the file again."
        elif isinstance(error, OSError):
            reason = f"{error.strerror or error}. Check the file."
        else:
            raise
        raise UnreadableFile(path, 1, reason) from error


def blocks(path: Path) -> Iterator[bytes]:
    """Yield a file's decompressed bytes. From a pipe, each line is yielded as it arrives."""
    with _opened(path) as (stored, opened):
        file, unpacked, is_pipe = cast(io.BufferedReader, opened), 0, not stored.seekable()
        read, block = file.read1 if is_pipe else file.read, b""
        # Line ends are detected from the first block, so it must hold at least a line.
        while b"\n" not in block and len(block) < _READ_BYTES and (more := read(_READ_BYTES)):
            block += more
        while block:
            unpacked += len(block)
            if not is_pipe:
                check_ratio(path, stored.tell(), unpacked)
            yield block
            block = read(_READ_BYTES)


def read_bytes(path: Path, most: int) -> bytes:
    """Return a file's decompressed bytes, and refuse more than `most`."""
    found, size = [], 0
    for block in blocks(path):
        found.append(block)
        if (size := size + len(block)) > most:
            raise too_large(path, f"{most:,} bytes")
    return b"".join(found)


def head(path: Path) -> str:
    """Return enough of the start of a file to detect its format."""
    known = _heads.get({})
    if path not in known:
        known[path] = next(fragments(path))[:_HEAD_CHARACTERS]
    return known[path]


@contextmanager
def reusing_heads() -> Iterator[None]:
    """Within the block, read each file's `head` only once, however many formats are tried."""
    token = _heads.set({})
    try:
        yield
    finally:
        _heads.reset(token)


def fragments(path: Path, *, prose: bool = False) -> Iterator[str]:
    """Yield a file's text in arbitrary fragments. Refuse it at the first undecodable line.

    Lines end in "\\n". With `prose`, a lone carriage return does not end a line, as for `wc`,
    unless the file has no other line ends.
    """
    settings, line = options.current(), 1
    for fragment in _with_newlines(path, prose):
        if _BAD_BYTE in fragment or "\0" in fragment:
            if not (settings.lossy or settings.legacy):
                raise _decode_error(path, line, fragment)
            mark = UNDECODED if settings.legacy else "\ufffd"
            fragment = fragment.replace(_BAD_BYTE, mark).replace("\0", mark)
        line += fragment.count("\n")
        yield fragment


def _with_newlines(path: Path, prose: bool) -> Iterator[str]:
    texts = _decoded(path)
    first, pending = next(texts), ""
    keep_lone_cr = prose and ("\n" in first.rstrip() or "\r" not in first.rstrip())
    for text in chain([first], texts):
        text, pending = pending + text, ""
        if "\r" in text:
            end = len(text.removesuffix("\r").removesuffix("\r"))
            # Twice, since Windows turns a "\r\n" that is written as text into "\r\r\n".
            text, pending = text[:end].replace("\r\n", "\n").replace("\r\n", "\n"), text[end:]
            text = text if keep_lone_cr else text.replace("\r", "\n")
        yield text
    yield "\n" * len(pending)


def available_lines(path: Path, *, prose: bool = False) -> Iterator[Chunk]:
    """Yield chunks of complete lines, each with as many as are available without blocking."""
    pending: list[str] = []
    line, size, longest = 1, 0, longest_record()
    for fragment in fragments(path, prose=prose):
        complete, newline, rest = fragment.rpartition("\n")
        if size + len(fragment.partition("\n")[0]) > longest:
            raise too_long(path, line, "line")
        if newline:
            yield Chunk(path, line, _without_boms("".join([*pending, complete, newline])))
            pending, size, line = [], 0, line + fragment.count("\n")
        pending.append(rest)
        size += len(rest)
    if last := _without_boms("".join(pending)):
        yield Chunk(path, line, f"{last}\n")


def chunks(path: Path, *, paragraphs: bool = False) -> Iterator[Chunk]:
    """Split a text file into chunks at line ends or, with `paragraphs`, at blank lines.

    The boundaries depend only on the text, so a file gives the same batches whatever its
    compression and encoding.
    """
    boundary, pending, line = _BLANK_LINE if paragraphs else _LINE_END, "", 1
    for chunk in available_lines(path):
        searched = len(pending) - 1
        pending += chunk.content
        while end := boundary.search(pending, max(CHUNK_CHARACTERS, searched)):
            text, pending, searched = pending[: end.end()], pending[end.end() :], 0
            yield Chunk(path, line, text)
            line += text.count("\n")
        if len(pending) > CHUNK_CHARACTERS + longest_record():
            start = line + pending.count("\n", 0, CHUNK_CHARACTERS)
            raise too_long(path, start, "sentence with no blank line")
    if pending:
        yield Chunk(path, line, pending)


def group_into_chunks(
    numbered: Iterable[tuple[int, _Item]], size: Callable[[_Item], int]
) -> Iterator[tuple[int, list[_Item]]]:
    """Yield lists of items of about a chunk's size, each with the number of its first item."""
    items: list[_Item] = []
    start = characters = 0
    for number, item in numbered:
        start = start or number
        items.append(item)
        if (characters := characters + size(item)) >= CHUNK_CHARACTERS:
            yield start, items
            items, start, characters = [], 0, 0
    if items:
        yield start, items


def lines(path: Path, *, prose: bool = True) -> Iterator[str]:
    return chain.from_iterable(
        split_lines(one.content) for one in available_lines(path, prose=prose)
    )


def read(path: Path, most: int) -> str:
    """Read an entire config or vocabulary file, to which `data.encoding` does not apply."""
    found, size = [], 0
    with options.applied(options.ReadOptions()):
        for fragment in fragments(path):
            found.append(fragment)
            if (size := size + len(fragment)) > most:
                raise too_large(path, f"{most:,} characters")
    return _without_boms("".join(found))


def split_lines(text: str) -> list[str]:
    # Not `splitlines`, which also breaks at separators that can occur inside a sentence.
    return text.removesuffix("\n").split("\n")


def printable(text: str) -> str:
    """Return the text with a question mark in place of each undecodable byte."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def check_ratio(path: Path, packed: int, unpacked: int) -> None:
    """Refuse a decompression bomb."""
    if unpacked > max(_ANY_RATIO_BYTES, MAX_RATIO * packed):
        reason = (
            f"It unpacks to over {MAX_RATIO} times its size, as no real data does. "
            "If it is what you meant, save it without compression."
        )
        raise UnreadableFile(path, 1, reason)


def too_long(path: Path, line: int, kind: str) -> UnreadableFile:
    longest = longest_record()
    hint = ", or raise memory.limit" if longest < MAX_RECORD_CHARACTERS else ""
    reason = f"A {kind} from here on is over {longest:,} characters. Split it{hint}."
    return UnreadableFile(path, line, reason)


def too_large(path: Path, limit: str) -> UnreadableFile:
    reason = f"It is over {limit}, the most for such a file. Check that it is the right one."
    return UnreadableFile(path, 1, reason)


def _decoded(path: Path) -> Iterator[str]:
    """Yield the decoded text. A byte-order mark overrides the configured encoding."""
    settings, source = options.current(), blocks(path)
    first, encoding = next(source, b""), options.encoding_named(settings.encoding or "utf-8")
    decoder = webencodings.IncrementalDecoder(encoding, "replace" if settings.lossy else "surefoot")
    if settings.legacy and first.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        decoder = codecs.getincrementaldecoder("utf-32")("surefoot")
    yield from filter(None, map(decoder.decode, chain([first], source)))
    yield decoder.decode(b"", final=True)


def _decode_error(path: Path, line: int, fragment: str) -> UnreadableFile:
    before, character, after = _NOT_TEXT.split(fragment, 1)
    near = before.rpartition("\n")[2][-20:] + "?" + after.partition("\n")[0][:20]
    named, what = options.current().encoding, "a bad byte" if character == _BAD_BYTE else "a NUL"
    hint = ", or name its encoding, as in --set data.encoding=cp1252 or utf-16le" * bool(named)
    reason = (
        f"This is not {(named or 'utf-8').upper()} text: it has {what} at {printable(near)!r}. "
        f"Save the file as plain text in UTF-8{hint}."
    )
    return UnreadableFile(path, line + before.count("\n"), reason)


def _without_boms(text: str) -> str:
    """Remove byte-order marks from the starts of lines, where `cat` leaves one for each file."""
    return re.sub("(?m)^\ufeff+", "", text) if "\ufeff" in text else text
