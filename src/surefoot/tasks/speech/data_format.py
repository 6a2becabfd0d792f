"""Read manifests into the cache.

All audio is decoded once. Only its length and hash are kept, unless it is embedded in a table.
"""

import hashlib
import json
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from surefoot.data import attachments, options
from surefoot.data.formats import predict_inputs
from surefoot.data.formats.records import Record
from surefoot.data.rows import check_all, no_labels
from surefoot.errors import BadExample, InputError
from surefoot.protocols import FILTERED, Chunk, Example, Parsed
from surefoot.tasks.data_format import DataFormat
from surefoot.tasks.speech.audio import decode
from surefoot.tasks.speech.audio.clip import MAX_SAMPLES, TOO_LONG, Clip, bad_audio
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.audio.fingerprints import files_of, fingerprint
from surefoot.tasks.speech.features.lhotse import read_features
from surefoot.tasks.speech.manifests import Manifests, discovery, embedded
from surefoot.tasks.speech.models.presets import SAMPLE_RATE
from surefoot.tasks.speech.text import units
from surefoot.tasks.speech.text.alignment import HOP, Alignment
from surefoot.tasks.speech.whisper import units as whisper
from surefoot.tasks.vocab.files import SPACE

_MAX_SECONDS = MAX_SAMPLES / SAMPLE_RATE
_INPUTS_AT_ONCE = 64
_VERSION = 6  # raise it when any file would be read differently, to retire cached rows


@dataclass(frozen=True)
class SpeechFormat(DataFormat):
    """Manifests of utterances. `manifests/__init__.py` says how to add a manifest format."""

    media_suffixes = discovery.MEDIA

    manifests: Manifests
    alignment: Alignment
    durations: tuple[float, float | None]
    run_commands: bool
    prompt: whisper.Prompt
    vocabulary: units.Vocabulary | None = None
    model_folder: Path | None = None
    scoring: bool = False
    """Whether to keep every utterance that can be decoded, with or without a loss."""

    def with_vocabulary(self, vocabulary: units.Vocabulary, model_folder: Path | None) -> Self:
        alignment = self.alignment.for_vocabulary(vocabulary)
        return replace(self, vocabulary=vocabulary, alignment=alignment, model_folder=model_folder)

    def for_scoring(self) -> Self:
        return replace(self, durations=(0, None), scoring=True)

    @cached_property
    def _units(self) -> units.Units:
        assert self.vocabulary
        return _units(json.dumps(self.vocabulary), self.model_folder, self.prompt)

    def cache_key(self) -> str:
        # As JSON, a vocabulary is the same whether it was just built or read from a run.
        rest = replace(self, vocabulary=None, model_folder=None)
        return f"speech {_VERSION} {rest!r} {json.dumps(self.vocabulary)}"

    def column_names(self) -> list[str]:
        return ["audio", "text", "id", "start", "end", "duration", "channel"]

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        root, is_given = self.manifests.audio_root, not self.manifests.stored_root
        if root and is_given and not os.path.isdir(root) and not options.current().legacy:
            raise InputError(
                f"options.audio_root is {root}, which is not a folder. Check the path."
            )
        return self.manifests.find_files(patterns)

    def find_inputs(self, pattern: str) -> list[Path]:
        """Return a folder as one input, so that `read_inputs` batches its audio files together."""
        deque(self.manifests.everything([pattern]), maxlen=0)  # this reports the unread files
        return [Path(pattern)]

    def read_inputs(self, path: Path) -> Iterator[predict_inputs.Inputs]:
        if path == predict_inputs.STDIN:
            return predict_inputs.read_inputs(path)
        found = ((line, one) for _, line, one in self.manifests.everything([str(path)]))
        return iter(lambda: list(islice(found, _INPUTS_AT_ONCE)), [])

    def files_beside(self, path: Path) -> list[Path]:
        return self.manifests.files_beside(path)

    def split_file(self, path: Path) -> Iterator[Chunk]:
        return self.manifests.split_file(path)

    def label_uses(self, rows: pa.Table) -> pa.Table:
        return no_labels()

    def read_chunk(self, chunk: Chunk) -> Parsed:
        files, content = list(chunk.layout.depends_on), list[str]()
        found = list(self.manifests.records(chunk))
        clips = (record["clip"] for _, record in found if isinstance(record, dict))
        attachment, addresses = embedded.for_cache(clips)

        def check(record: Record) -> Example:
            clip: Clip = record["clip"]
            try:
                example = self.check(record, addresses)
            except BadExample as problem:
                text = record["text"]
                problem.reference = None if text is None else self._reference(text)
                files.extend(files_of(clip) if problem.code == FILTERED else ())
                raise
            files.extend(files_of(clip))
            # Hash the frames, not their archive: it may be huge, and they decode alike everywhere.
            content.append(str(example.key)[:64] if clip.features else fingerprint(clip))
            return example

        parsed = check_all(found, check)
        digest = "".join(content).encode()
        return parsed._replace(depends_on=tuple(files), content=digest, attachment=attachment)

    def check(self, record: Record, addresses: Mapping[bytes, str] | None = None) -> Example:
        """Tokenize and measure one utterance, or raise `BadExample`.

        `addresses` says where embedded audio will be in the cache.
        """
        tokenizer = self._units
        text = tokenizer.tidy(record["text"] or "")
        if record["text"] is None or not (text or self.scoring):
            hint = " If it is in another column: --set data.columns.text=COLUMN"
            message = "It has no transcript. Add one, or remove the row."
            raise BadExample("empty", message + hint * (record["text"] is None))
        tokens, unknown = tokenizer.encode(text)
        if not self.scoring and all(tokenizer.tokens[n] == SPACE for n in tokens):
            message = f"No unit can encode {text!r:.60}. Check options.units."
            raise BadExample("unknown-units", message)
        samples, digest = self._measure(record["clip"])
        if not self.scoring:
            self._filter(samples / SAMPLE_RATE)
            refuse_unalignable(self.alignment, record["clip"], samples, tokens)
        clip = record["clip"]
        clip = clip._replace(embedded=addresses.get(clip.embedded)) if addresses else clip
        fields = {"clip": clip.pack(), "samples": samples, "text": text, "tokens": tokens}
        fields |= self._reference(text) if self.scoring else {}
        fields |= {attachments.COLUMN: clip.embedded} if clip.embedded else {}
        # Keyed by content, so that moving a corpus changes neither its dev split nor augmentation.
        key = digest + text
        return Example(fields | {"unknown": json.dumps(unknown)}, samples / SAMPLE_RATE, key)

    def _reference(self, text: str) -> dict[str, str]:
        """Return the fields that an output is scored against."""
        normalized = {"normalized": self._units.normalized(text)} if self._units.normalizer else {}
        return {"text": text} | normalized

    def _measure(self, clip: Clip) -> tuple[int, str]:
        """Return the number of samples and their hash, holding one block at a time."""
        samples, digest = 0, hashlib.sha256()
        if options.current().legacy and decode.needs_ffmpeg(clip):
            raise bad_audio(clip, "unreadable-audio", "could not be read when this run began.")
        try:
            blocks = decode.blocks(clip, SAMPLE_RATE, 1, self.run_commands, _MAX_SECONDS)
            for block in [read_features(clip)] if clip.features else blocks:
                samples += num_samples(block)
                digest.update(np.ascontiguousarray(block).data)
        except BadExample as problem:  # a clip that the user filters out is not a bad example
            if problem.code == TOO_LONG and (self.durations[1] or math.inf) <= _MAX_SECONDS:
                raise BadExample(FILTERED, "It lasts longer than options.max_duration.") from None
            raise
        return samples, digest.hexdigest()

    def _filter(self, seconds: float) -> None:
        shortest, longest = self.durations
        if not shortest <= seconds <= (longest or math.inf):
            bound = (
                f"min_duration is {shortest:g}"
                if seconds < shortest
                else f"max_duration is {longest:g}"
            )
            raise BadExample(FILTERED, f"It lasts {seconds:.2f} s, and options.{bound}.")


@lru_cache(4)
def _units(encoded: str, model_folder: Path | None, prompt: whisper.Prompt) -> units.Units:
    """Return the tokenizer for a vocabulary given as JSON."""
    if whisper.KEY in (vocabulary := json.loads(encoded)):
        return whisper.WhisperUnits(vocabulary, model_folder, prompt)
    return units.Units(vocabulary)


def load_sound(clip: Clip, run_commands: bool, speed: float = 1) -> Samples:
    """Return the clip's stored features if it has them, or else its samples."""
    if clip.features:
        return read_features(clip)
    return decode.read(embedded.with_audio(clip), SAMPLE_RATE, speed, run_commands)


def num_samples(sound: Samples) -> int:
    """Return the length in samples, of either samples or stored features."""
    return len(sound) * (1 if sound.ndim == 1 else HOP)


def refuse_unalignable(
    alignment: Alignment, clip: Clip, samples: int, tokens: Sequence[int]
) -> None:
    if reason := alignment.why_unalignable(samples, tokens):
        message = f"{reason}. {alignment.ADVICE}"
        raise BadExample(alignment.CODE, message, [] if clip.command else files_of(clip))
