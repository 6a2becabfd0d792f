"""Finding and reading pairs of texts, in any of their formats."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from surefoot.data import options
from surefoot.data.formats import delimited, parallel_text, records, text
from surefoot.data.formats.records import Record
from surefoot.data.paths import COMPRESSED, expand, suffix, uncompressed, unread_files_notice
from surefoot.errors import BadExample, InputError
from surefoot.protocols import Chunk, Example
from surefoot.tasks.seq2seq import columns, tmx

_USUAL_NAMES = [("source", "target"), ("src", "tgt"), ("src", "trg")]
_RECORD_SUFFIXES = (*records.SUFFIXES, *delimited.SUFFIXES, tmx.SUFFIX)


@dataclass(frozen=True)
class Sides:
    """The names of the source and the target: two fields, or the extensions of two files."""

    source: str
    target: str

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        """List the data files. A line-aligned pair, or its stem, gives its source file."""
        extensions = tuple(f".{name.lower()}" for pair in self._name_pairs for name in pair)
        found: dict[Path, Path] = {}
        paths = expand(chain(*map(self._complete_stem, patterns)), _RECORD_SUFFIXES + extensions)
        for path in paths:
            first = (self._file_pair(path, paths) or [path])[0]
            found.setdefault(first.resolve(), first)
        return list(found.values())

    def find_sources(self, pattern: str) -> list[Path]:
        """List the files to translate. They need no targets, and any beside them are left out."""
        extensions = (
            *_RECORD_SUFFIXES,
            ".txt",
            *(f".{source.lower()}" for source, _ in self._name_pairs),
        )
        paths = expand(self._complete_stem(pattern), extensions)
        targets = set()
        for path in paths:
            with suppress(InputError):
                targets.update(self.files_beside(path))
        if unread := unread_files_notice([pattern], [*paths, *targets], ()):
            options.note(unread)
        return [path for path in paths if path not in targets] or paths

    def files_beside(self, path: Path) -> list[Path]:
        return self._file_pair(path)[1:]

    def split_file(self, path: Path) -> Iterator[Chunk]:
        if pair := self._file_pair(path):
            return parallel_text.split(*pair)
        if suffix(path) in records.SUFFIXES:
            return records.split(path)
        split = tmx.split if suffix(path) == tmx.SUFFIX else columns.split
        return split(path, [self.source, self.target])

    def records(self, chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
        if isinstance(chunk.content, list):
            return self._aligned_records(chunk)
        if isinstance(chunk.content, tmx.Units):
            return iter(chunk.content.rows)
        found = list(
            (delimited if isinstance(chunk.content, delimited.Table) else records).records(chunk)
        )
        if first := next((record for _, record in found if isinstance(record, dict)), None):
            columns.note_unread(chunk.path, first, (self.source, self.target))
        return iter(found)

    def every_record(self, chunk: Chunk) -> list[tuple[int, Any]]:
        """Like `records`, but keep lines that are blank in both files, so each has a result."""
        if not isinstance(chunk.content, list):
            return list(self.records(chunk))
        numbered = enumerate(chunk.content, chunk.line)
        return [(line, {self.source: one, self.target: other}) for line, (one, other) in numbered]

    def source_of(self, record: Record) -> str:
        """Return a record's source text. A list is joined, as the sentences of one text."""
        return " ".join(part.strip() for part in records.texts(record, self.source)).strip()

    def references_of(self, record: Record) -> list[str]:
        """Return a record's target texts that are not empty."""
        return [one.strip() for one in records.texts(record, self.target) if one.strip()]

    def pair_of(self, given: str | Record) -> tuple[str, str]:
        """Return the source and the first target of an input that is to be scored."""
        if not isinstance(given, Mapping):
            message = f'A pair to score is a record with "{self.source}" and "{self.target}".'
            raise BadExample("missing-field", message)
        return self.source_of(given), next(iter(self.references_of(given)), "")

    def check(self, record: Record) -> Example:
        """Make an example. A list of targets is several references, and training uses the first."""
        source, references = self.source_of(record), self.references_of(record)
        if not source or not references:
            side = self.target if source else self.source
            raise BadExample("empty", f"Its {side} text is empty. Fill it in, or remove the pair.")
        return Example({"source": source, "references": references}, key=source)

    def texts(self, paths: Iterable[Path]) -> Iterator[str]:
        """Yield the texts of the usable pairs. Bad rows are reported when the files are cached."""
        for path in paths:
            try:
                for chunk in self.split_file(path):
                    for _, record in self.records(chunk):
                        yield from self._texts_of(record)
            except text.UnreadableFile:
                continue

    def _texts_of(self, record: Record | BadExample) -> list[str]:
        try:
            fields: Any = None if isinstance(record, BadExample) else self.check(record).fields
        except BadExample:
            return []
        return [fields["source"], fields["references"][0]] if fields else []

    def _aligned_records(self, chunk: Chunk) -> Iterator[tuple[int, Record | BadExample]]:
        for line, (source, target) in enumerate(chunk.content, chunk.line):
            if source.strip() or target.strip():
                yield line, {self.source: source, self.target: target}

    @property
    def _name_pairs(self) -> list[tuple[str, str]]:
        return [(self.source, self.target), *_USUAL_NAMES]

    def _complete_stem(self, pattern: str) -> list[str]:
        """Turn a stem such as `train` into `train.src`, unless the pattern matches as it is."""
        pattern = os.path.expanduser(pattern)
        if os.path.exists(pattern) or glob.glob(pattern, recursive=True):
            return [pattern]
        names = (
            f"{pattern}.{one}{end}" for one, _ in self._name_pairs for end in ("", *COMPRESSED)
        )
        siblings = sorted(glob.glob(f"{glob.escape(pattern)}.*"))
        return [name for name in names if os.path.exists(name)][:1] or siblings[:1] or [pattern]

    def _file_pair(self, path: Path, named: Sequence[Path] = ()) -> list[Path]:
        """Return the source and target files for `path`, or none if it holds both sides.

        The `named` files improve the error.
        """
        if suffix(path) in _RECORD_SUFFIXES:
            return []
        name = uncompressed(path.name)
        for pair in self._name_pairs:
            if extension := next((e for e in pair if f".{name}".endswith(f".{e}")), None):
                stem = name.removesuffix(extension)
                return [path if e == extension else _beside(path, stem + e) for e in pair]
        for first, second in self._name_pairs:
            if partner := _with_word(path, first, second):
                return [path, partner]
            if partner := _with_word(path, second, first):
                return [partner, path]
        if columns.is_tabbed_text(path):
            return []
        own, other = _likely_extensions(path, named)
        raise InputError(
            f"{path} is not {', '.join(_RECORD_SUFFIXES)}, .{self.source} or .{self.target}. For "
            "line-aligned files, name the extensions, or the words in which their names differ: "
            f"--set options.source={shlex.quote(own)} --set options.target={shlex.quote(other)}, "
            "or the other way round."
        )


def _beside(path: Path, name: str) -> Path:
    """Return the file `name` in the folder of `path`, compressed or not."""
    own = path.name.removeprefix(uncompressed(path.name))
    names = [name + end for end in (own, "", *COMPRESSED)]
    if found := next(filter(Path.is_file, map(path.with_name, names)), None):
        return found
    raise InputError(f"{path} needs {path.with_name(name)} beside it, with a line for each line.")


def _with_word(path: Path, own: str, other: str) -> Path | None:
    """Find the file whose name has `other` for the word `own`, as in OpenNMT's src-train.txt."""
    word = re.fullmatch(rf"(.*[-_.]|){re.escape(own)}([-_.].*)", path.name)
    partner = word and path.parent / f"{word[1]}{other}{word[2]}"
    return partner if partner and partner.is_file() else None


def _likely_extensions(path: Path, named: Sequence[Path]) -> tuple[str, str]:
    """Guess the extensions of a pair of line-aligned files, for an error message."""
    stem, _, own = uncompressed(path.name).rpartition(".")
    beside = sorted(path.parent.glob(f"{glob.escape(stem)}.*"), key=lambda p: (p not in named, p))
    extensions = (
        uncompressed(one.name).removeprefix(f"{stem}.")
        for one in beside
        if suffix(one) not in _RECORD_SUFFIXES
    )
    return own, next((extension for extension in extensions if extension != own), "EXTENSION")
