"""`DataFormat`: how a task finds and parses its data files. Subclass it to add a file format."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from surefoot.data import options
from surefoot.data.formats import predict_inputs, records, split_filter, text
from surefoot.data.paths import expand, suffix, unread_files_notice
from surefoot.data.rows import check_all, no_labels
from surefoot.protocols import Chunk, Example, Parsed
from surefoot.tasks.cache_keys import attribute_digests, source_digests

if TYPE_CHECKING:
    from surefoot.data.corpus import Corpus
    from surefoot.tasks.base import Task

_RECORDS_PER_CHUNK = 1024


class Doubt(NamedTuple):
    """A row of a table that is trained on, and that `check` asks the user to look at."""

    row: int
    code: str
    message: str


class DataFormat:
    """A file format. Return an instance from `Task.build_data_format`.

    Most formats only set `suffixes` and override `read_records`. To fill the cache, one process
    calls `split_file`, and workers call `read_chunk` on the chunks in parallel.
    """

    suffixes: tuple[str, ...] = records.SUFFIXES
    """The file extensions to take from a folder, in lower case. Compressed files match too."""
    media_suffixes: tuple[str, ...] = ()
    """Extensions of files that rows point to, such as audio. They are not reported as unread."""
    vocabulary: dict[str, Any] | None = None
    """The result of `HasVocabulary.build_vocabulary`, once `with_vocabulary` has set it."""
    model_folder: Path | None = None
    """A model folder that has this vocabulary, if there is one."""
    scoring: bool = False
    """Whether the files are a dev or test set, from which no row should be filtered."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def column_names(self) -> Collection[str] | None:
        """Return the names that `data.columns` may map, or None to allow any."""
        return None

    def read_records(self, path: Path) -> records.Rows:
        """Yield `(line number, record)` for each row, or a `BadExample` in place of the record."""
        return records.read(path)

    def read_lines(self, path: Path) -> Iterator[tuple[int, str]]:
        """Yield `(line number, line)` from a text file, decompressed and decoded."""
        return enumerate(text.lines(path, prose=False), 1)

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        """List the data files that the given files, folders and globs stand for."""
        return expand(patterns, self.suffixes)

    def files_beside(self, path: Path) -> list[Path]:
        """List the other files that are read together with `path`, such as its labels."""
        return []

    def split_file(self, path: Path) -> Iterator[Chunk]:
        """Split a file into chunks that workers can parse independently."""
        rows = iter(self.read_records(path))
        while some := list(islice(rows, _RECORDS_PER_CHUNK)):
            yield Chunk(path, some[0][0], some)

    def parse_chunk(self, chunk: Chunk) -> records.Rows:
        """Yield a chunk's records, numbered as by `read_records`. Override it with `split_file`."""
        yield from chunk.content

    def check(self, record: dict[str, Any]) -> Example:
        """Turn a record into an example. Override it to use `vocabulary` or `scoring`."""
        return self.task.check(record)

    def read_chunk(self, chunk: Chunk) -> Parsed:
        """Parse and check a chunk. Return its usable rows as a table, and its rejected rows."""
        rows = split_filter.kept(chunk.path, self.parse_chunk(chunk), may_be_filtered=True)
        return check_all(rows, self.check)

    def label_uses(self, rows: pa.Table) -> pa.Table:
        """Return each use of a label in `rows`, as a table with the columns "row" and "label"."""
        if self.task.label_field is None:
            return no_labels()
        column, row = rows[self.task.label_field].combine_chunks(), np.arange(len(rows))
        if pa.types.is_list(column.type):
            column, row = column.flatten(), compute.list_parent_indices(column)
        return pa.table({"row": row, "label": column.cast(pa.string())}).drop_null()

    def doubts(self, corpus: Corpus) -> Callable[[pa.Table], list[Doubt]] | None:
        """Return a function that finds the doubtful rows in each part of `corpus`, for `check`."""
        return None

    def cache_key(self) -> str:
        """Return a key that changes whenever a file would be read differently."""
        state = {k: v for k, v in vars(self).items() if k not in ("task", "model_folder")}
        code = source_digests(self, DataFormat)
        return repr((self.task.cache_key(), code, attribute_digests(state)))

    def find_inputs(self, pattern: str) -> list[Path]:
        """List the files that a folder or glob stands for in `predict`, and report the others."""
        files = expand([pattern], (*self.suffixes, ".txt"))
        if unread := unread_files_notice([pattern], files, ()):
            options.note(unread)
        return files

    def read_inputs(self, path: Path) -> Iterator[predict_inputs.Inputs]:
        """Yield a file's inputs for `predict`, as lists of `(line number, string or record)`."""
        if path.is_file() and suffix(path) in self.suffixes:
            return (list(self.parse_chunk(chunk)) for chunk in self.split_file(path))
        return predict_inputs.read_inputs(path)

    def with_vocabulary(self, vocabulary: dict[str, Any], model_folder: Path | None) -> Self:
        """Return a copy that has the run's or the model's vocabulary."""
        return self._copy(vocabulary=vocabulary, model_folder=model_folder)

    def for_scoring(self) -> Self:
        """Return a copy for reading a dev or test set."""
        return self._copy(scoring=True)

    def _copy(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)  # a subclass may be a frozen dataclass
        return changed


class RecordFormat(DataFormat):
    """The default format: JSON Lines, a JSON array, Parquet or Arrow, parsed in parallel."""

    def split_file(self, path: Path) -> Iterator[Chunk]:
        return records.split(path)

    def parse_chunk(self, chunk: Chunk) -> records.Rows:
        return records.records(chunk)

    def for_scoring(self) -> Self:
        return self  # dev files are read like training files, so they share cache entries
