"""The seq2seq data format. `pairs.py` parses the files, and this module tokenizes the pairs."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from surefoot.data import options as read_options
from surefoot.data.corpus import Corpus
from surefoot.data.formats import delimited, parallel_text, predict_inputs, slips, text
from surefoot.data.formats.records import Record, Rows
from surefoot.data.paths import suffix
from surefoot.data.rows import ID, LINE, SIZE, no_labels
from surefoot.errors import BadExample, InputError
from surefoot.protocols import FILTERED, Chunk, Example, Parsed, Rejected
from surefoot.tasks.data_format import DataFormat, Doubt
from surefoot.tasks.seq2seq import columns, languages, odd_pairs, tmx
from surefoot.tasks.seq2seq.pairs import Sides
from surefoot.tasks.vocab import tokenizer
from surefoot.tasks.vocab.files import Vocabulary

_VERSION = 4  # raise it when any file would be read differently, to invalidate cached rows
_TEXTS_PER_CALL = 256
_CHARACTERS_PER_TOKEN, _MIN_CHARACTERS = 64, 100_000


@dataclass(frozen=True)
class PairFormat(DataFormat):
    """Reads pairs of texts, and caches their token ids and the text of the references."""

    sides: Sides
    check_pair: Callable[[Record], Example]
    given_prefix: str | None
    given_languages: tuple[str | None, str | None]
    limits: tuple[int, int]
    """The source and target lengths in training. A row's size is its tokens within them."""
    longest: int
    """The most tokens of a side that training or evaluation uses."""
    drops_long_pairs: bool = False
    predicts_on_pairs: bool = False
    """Whether `predict` reads both sides, to score them."""
    vocabulary: Vocabulary | None = None
    model_folder: Path | None = None
    scoring: bool = False

    def prefix_for(self, vocabulary: Vocabulary) -> str:
        """Return the text to put before each source. Shells drop its last space, so add one."""
        prefix = vocabulary.get("prefix") if self.given_prefix is None else self.given_prefix
        return f"{prefix.rstrip()} " if prefix else ""

    def languages_for(self, vocabulary: Vocabulary) -> languages.Wanted | None:
        """Return each side's language: its option, its field or file name, or the stored one."""
        if "languages" not in vocabulary and not any(self.given_languages):
            return None
        names = self.sides.source, self.sides.target
        stored = vocabulary.get("languages", (None, None))
        return [
            (given or (earlier if name in ("source", "target") else name), bool(given))
            for given, name, earlier in zip(self.given_languages, names, stored, strict=True)
        ]

    def cache_key(self) -> str:
        assert self.vocabulary
        prefix, wanted = self.prefix_for(self.vocabulary), self.languages_for(self.vocabulary)
        options = prefix, self.limits, _max_characters(self.longest), wanted, self.scoring
        drops = self.drops_long_pairs
        return f"seq2seq {_VERSION} {self.sides} {options!r} {drops} {self.vocabulary}"

    def column_names(self) -> list[str]:
        return [self.sides.source, self.sides.target, "id"]

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        return self.sides.find_files(patterns)

    def find_inputs(self, pattern: str) -> list[Path]:
        if self.predicts_on_pairs:
            return self.sides.find_files([pattern])
        return self.sides.find_sources(pattern)

    def read_inputs(self, path: Path) -> Iterator[predict_inputs.Inputs]:
        if self.predicts_on_pairs and path.is_file():
            return map(self.sides.every_record, self.sides.split_file(path))
        if suffix(path) == tmx.SUFFIX:
            return (chunk.content.rows for chunk in tmx.split(path, [self.sides.source]))
        if suffix(path) not in delimited.SUFFIXES:
            return predict_inputs.read_inputs(path)
        chunks = columns.split(path, [self.sides.source], [self.sides.target])
        return (list(delimited.records(chunk)) for chunk in chunks)

    def files_beside(self, path: Path) -> list[Path]:
        return self.sides.files_beside(path)

    def split_file(self, path: Path) -> Iterator[Chunk]:
        """The layout of two line-aligned files is the stretches in which they are out of step."""
        partner, chunks = self.sides.files_beside(path), self.sides.split_file(path)
        if not partner or read_options.current().legacy:
            return chunks
        found = parallel_text.find_slips(path, *partner)
        if found and self.scoring:  # a score must cover the whole test set
            deque(chunks, maxlen=0)  # an error about blank lines says more
            raise text.UnreadableFile(path, found[0].first, _out_of_step(found[0], *partner))
        layout = [(one.first, one.last, _out_of_step(one, *partner)) for one in found]
        return (chunk._replace(layout=layout) for chunk in chunks)

    def label_uses(self, rows: pa.Table) -> pa.Table:
        return no_labels()

    def parse_chunk(self, chunk: Chunk) -> Rows:
        slipped = chunk.layout if isinstance(chunk.content, list) and chunk.layout else ()
        for line, record in self.sides.records(chunk):
            why = next((why for first, last, why in slipped if first <= line <= last), None)
            yield line, BadExample("misaligned", why) if why else record

    def doubts(self, corpus: Corpus) -> Callable[[pa.Table], list[Doubt]]:
        assert corpus.vocabulary
        prefix = self.prefix_for(corpus.vocabulary).strip()
        tokens = 0
        if prefix:
            tokens = len(_tokenizer(json.dumps(corpus.vocabulary), None).tokenize(prefix))
        return odd_pairs.finder(corpus.sample(5000), tokens)

    def check(self, record: Record) -> Example:
        return self._check_for_scoring(record) if self.scoring else self.check_pair(record)

    def read_chunk(self, chunk: Chunk) -> Parsed:
        assert self.vocabulary
        rows, rejected, *_ = super().read_chunk(chunk)
        if not len(rows):
            return Parsed(rows, rejected)
        text_tokenizer = _tokenizer(json.dumps(self.vocabulary), self.model_folder)
        prefix = self.prefix_for(self.vocabulary)
        if wanted := self.languages_for(self.vocabulary):
            languages.set_in_tokenizer(text_tokenizer, wanted)
        sources, firsts = (
            [shortened(one, self.longest) for one in column.to_pylist()]
            for column in (rows["source"], compute.list_element(rows["references"], 0))
        )
        rows, size = rows.drop_columns(["source", SIZE]), np.zeros(len(rows))
        sides = {
            "source": encode(text_tokenizer, [prefix + one for one in sources]),
            "target": encode(text_tokenizer, firsts, as_target=True),
        }
        for (name, ids), limit in zip(sides.items(), self.limits, strict=True):
            rows = rows.append_column(name, pa.array(ids, pa.list_(pa.int32())))
            size += np.minimum([len(one) for one in ids], limit)
        rows = rows.append_column(SIZE, pa.array(size))
        if self.drops_long_pairs and not self.scoring:
            rows, dropped = self._without_long_pairs(rows)
            rejected = sorted([*rejected, *dropped], key=lambda one: one.line)
        return Parsed(rows, rejected)

    def _without_long_pairs(self, rows: pa.Table) -> tuple[pa.Table, list[Rejected]]:
        dropped = {}
        for side, limit in zip(("source", "target"), self.limits, strict=True):
            message = f"Its {side} has over {limit:,} tokens, and options.long_pairs is drop."
            for row in np.flatnonzero(compute.list_value_length(rows[side]).to_numpy() > limit):
                dropped[row] = Rejected(
                    rows[LINE][row].as_py(), FILTERED, message, rows[ID][row].as_py()
                )
        return rows.filter(~np.isin(np.arange(len(rows)), [*dropped])), [*dropped.values()]

    def _check_for_scoring(self, record: Record) -> Example:
        """Keep a pair whose reference is empty, and the reference of one with no usable source."""
        references = self.sides.references_of(record) or [""]
        try:
            return self.check_pair(record)
        except BadExample as problem:
            if problem.code == "empty" and (source := self.sides.source_of(record)):
                return Example({"source": source, "references": references}, key=source)
            problem.reference = {"references": references}
            raise


def _out_of_step(slip: slips.Slip, partner: Path) -> str:
    hint = "Look for a missing or extra line at each end of that stretch."
    return f"{slip.describe(partner.name)} {hint}"


def shortened(long: str, limit: int) -> str:
    """Drop what lies far past `limit` tokens. A tokenizer takes about 200 bytes a character."""
    return long[: _max_characters(limit)]


def _max_characters(limit: int) -> int:
    return max(_MIN_CHARACTERS, _CHARACTERS_PER_TOKEN * limit)


def encode(text_tokenizer: Any, texts: list[str], as_target: bool = False) -> list[list[int]]:
    """Return the token ids of each text."""
    ids: list[list[int]] = []
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        some = {"text_target" if as_target else "text": texts[start : start + _TEXTS_PER_CALL]}
        try:
            ids += text_tokenizer(**some, return_attention_mask=False, verbose=False).input_ids
        except KeyError as error:  # a multilingual tokenizer lacks the language
            raise InputError(
                f"The tokenizer of {text_tokenizer.name_or_path} has no language {error}. "
                "Give both: --set options.source_language=CODE --set options.target_language=CODE"
            ) from error
    return ids


@lru_cache(1)
def _tokenizer(vocabulary: str, model: Path | None) -> Any:
    return tokenizer.make(json.loads(vocabulary), model)
