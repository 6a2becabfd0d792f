"""What fills the cache. All audio is decoded once, and only facts about it are kept."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from surefoot.data.records import Record
from surefoot.data.rows import check_all, no_labels
from surefoot.errors import BadExample
from surefoot.protocols import FILTERED, Chunk, Example, Parsed
from surefoot.tasks.speech import audio, units
from surefoot.tasks.speech.alignment import HOP, Alignment
from surefoot.tasks.speech.audio import Samples
from surefoot.tasks.speech.clips import MAX_HELD, TOO_LONG, Clip
from surefoot.tasks.speech.manifests import Manifests
from surefoot.tasks.speech.presets import RATE
from surefoot.tasks.speech.stored_features import read_features
from surefoot.tasks.vocab.files import SPACE

_LONGEST = MAX_HELD / RATE
_VERSION = 2  # raise it when any file would be read differently, to retire cached rows


@dataclass(frozen=True)
class UtteranceReader:
    manifests: Manifests
    vocabulary: str
    """As JSON."""
    alignment: Alignment
    durations: tuple[float, float | None]
    run_commands: bool

    def cache_key(self) -> str:
        return f"speech {_VERSION} {self!r}"

    def files_beside(self, path: Path) -> list[Path]:
        return self.manifests.files_beside(path)

    def split_file(self, path: Path) -> Iterator[Chunk]:
        return self.manifests.split_file(path)

    def label_uses(self, rows: pa.Table) -> pa.Table:
        return no_labels()

    def read_chunk(self, chunk: Chunk) -> Parsed:
        return check_all(self.manifests.records(chunk), self.check)

    def check(self, record: Record) -> Example:
        cutter = units.cached(self.vocabulary)
        if not (text := cutter.tidy(record["text"] or "")):
            raise BadExample("empty", "It has no transcript. Add one, or remove the row.")
        tokens, unknown = cutter.encode(text)
        if all(cutter.tokens[n] == SPACE for n in tokens):
            message = f"No unit can write {text!r:.60}. Check options.units."
            raise BadExample("unknown-units", message)
        sound = self._sound(record["clip"])
        samples = length_of(sound)
        self._filter(samples / RATE)
        refuse_unalignable(self.alignment, record["clip"], samples, tokens)
        fields = {"clip": record["clip"].pack(), "samples": samples, "text": text, "tokens": tokens}
        # By content, so that moving a corpus changes neither its dev slice nor its augmentation.
        key = hashlib.sha256(np.ascontiguousarray(sound).data).hexdigest() + text
        return Example(fields | {"unknown": json.dumps(unknown)}, samples / RATE, key)

    def _sound(self, clip: Clip) -> Samples:
        try:
            return sound_of(clip, self.run_commands)
        except BadExample as problem:  # one that the user filters out is no fault in the data
            if problem.code == TOO_LONG and (self.durations[1] or math.inf) <= _LONGEST:
                raise BadExample(FILTERED, "It lasts longer than options.max_duration.") from None
            raise

    def _filter(self, seconds: float) -> None:
        least, most = self.durations
        if not least <= seconds <= (most or math.inf):
            bound = f"min_duration is {least:g}" if seconds < least else f"max_duration is {most:g}"
            raise BadExample(FILTERED, f"It lasts {seconds:.2f} s, and options.{bound}.")


def sound_of(clip: Clip, run_commands: bool, speed: float = 1) -> Samples:
    """Its stored features, or else its samples."""
    if clip.features:
        return read_features(clip)
    return audio.read(clip, RATE, speed, run_commands)


def length_of(sound: Samples) -> int:
    """In samples, for stored features too."""
    return len(sound) * (1 if sound.ndim == 1 else HOP)


def refuse_unalignable(
    alignment: Alignment, clip: Clip, samples: int, tokens: Sequence[int]
) -> None:
    if fault := alignment.fault(samples, tokens):
        message = f"{fault}. Check that this transcript belongs to this audio."
        raise BadExample("unalignable", message, [] if clip.command else [clip.source])
