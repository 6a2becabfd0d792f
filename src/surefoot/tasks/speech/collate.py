"""Build a batch from cached rows. The audio is decoded, checked again and augmented here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.random import Generator
from torch import Tensor

from surefoot.data.rows import DRAW, KEY
from surefoot.tasks.speech.audio import decode
from surefoot.tasks.speech.audio.clip import Clip, bad_audio
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.data_format import load_sound, num_samples, refuse_unalignable
from surefoot.tasks.speech.features import augment, chunk_inputs
from surefoot.tasks.speech.features.augment import NoiseSource
from surefoot.tasks.speech.features.fbank import filterbank, with_silence
from surefoot.tasks.speech.features.joining import Utterance, joined
from surefoot.tasks.speech.models.ctc import Counts
from surefoot.tasks.speech.models.presets import SAMPLE_RATE, Shape
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.text.tokenizer import Units

_MAX_UNWINDOWED_SAMPLES = 60 * SAMPLE_RATE  # attention's memory grows with the square of the length
_MOST_SILENCE = 64  # frames


class Padded(NamedTuple):
    """Sequences of different lengths, padded into one tensor."""

    values: Tensor
    """[batch, longest, ...], with zeros after each end."""
    lengths: Counts


class Batch(NamedTuple):
    inputs: Padded
    targets: Padded
    texts: list[str]
    without_loss: Sequence[tuple[str, str]] = ()
    """The packed clip and text of each row that is scored but has no loss.

    These rows are unalignable or very long, and are transcribed as in `predict`.
    """
    order: Sequence[int] = ()
    """In scoring, the position of each row in `texts` followed by `without_loss`."""
    has_two_views: bool = False
    """Whether the second half of the batch is the first with other masks, for CR-CTC."""


def _has_loss(alignment: Alignment, row: dict[str, Any]) -> bool:
    fits = bool(row["tokens"]) and not alignment.why_unalignable(row["samples"], row["tokens"])
    return fits and row["samples"] <= _MAX_UNWINDOWED_SAMPLES


@dataclass(frozen=True)
class Collator:
    """Loads and augments utterances. A row's augmentation is seeded by its key and its draw."""

    alignment: Alignment
    units: Units
    shape: Shape | None
    """None for a Hugging Face model."""
    centred: Callable[[Samples], Samples]
    chunk: int | None
    """The size of a streaming model's chunks."""
    run_commands: bool
    speeds: Sequence[float]
    noises: NoiseSource
    spec_augment: float
    views: int
    may_join: bool
    """False if a row's gradient must not depend on the rows beside it."""

    def batch(self, rows: pa.Table, training: bool) -> Batch:
        each, records, random = [], rows.to_pylist(), None
        for row in records:
            random = np.random.default_rng([row.get(DRAW, 0), row[KEY]]) if training else None
            each.append(Utterance(self._views(row, random), row["tokens"]))
        if random and self.may_join and self.shape:
            each = joined(each, self.units, random)
        views = len(each[0].views)
        inputs = [one.views[n] for n in range(views) for one in each]
        targets = [np.array(one.tokens, np.int64) for one in each] * views
        texts = [row["text"] for row in records]
        return Batch(pad(inputs), pad(targets, spare=1), texts, has_two_views=views == 2)

    def for_scoring(self, rows: pa.Table) -> Batch:
        """Build a batch that keeps every row, even those that have no loss."""
        has_loss = np.array([_has_loss(self.alignment, row) for row in rows.to_pylist()])
        others = [(row["clip"], row["text"]) for row in rows.filter(~has_loss).to_pylist()]
        order = (~has_loss).argsort(kind="stable").argsort().tolist()
        if has_loss.any():
            batch = self.batch(rows.filter(has_loss), False)
            return batch._replace(without_loss=others, order=order)
        empty = Padded(torch.zeros(0, 0), np.zeros(0, np.int64))
        return Batch(empty, empty, [], others, order)

    def as_input(self, sound: Samples) -> Samples:
        """Convert samples or stored features to what the model takes outside training."""
        return chunk_inputs.whole_chunks(sound, self.chunk) if self.chunk else self._features(sound)

    def _features(self, sound: Samples) -> Samples:
        if self.alignment.convolutions is not None:
            return sound
        return self.centred(filterbank(sound) if sound.ndim == 1 else sound)

    def _views(self, row: dict[str, Any], random: Generator | None) -> list[Samples]:
        clip, tokens, speed = Clip.unpack(row["clip"]), row["tokens"], 1.0
        if random and not clip.features:
            speed = self.speeds[int(random.integers(len(self.speeds)))]
            if self.alignment.why_unalignable(
                decode.length_at_speed(row["samples"], speed), tokens
            ):
                speed = 1.0  # the utterance is valid, but too dense to align when sped up
        sound = load_sound(clip, self.run_commands, speed)
        refuse_unalignable(self.alignment, clip, samples := num_samples(sound), tokens)
        if samples != decode.length_at_speed(row["samples"], speed):
            raise bad_audio(
                clip, "changed-audio", "has changed since the run began. Restore the file."
            )
        if not random:
            return [self.as_input(sound)]
        if drawn := self.noises.draw(random, samples, SAMPLE_RATE):
            noise, power_ratio = drawn
            if clip.features:
                sound = augment.mix_features(sound, filterbank(noise), power_ratio)
            else:
                sound = augment.mix(sound, noise, power_ratio)
        sound = self._features(sound)
        if not (shape := self.shape):  # a model that takes samples masks its own features
            return [sound]
        if shape.gain_db:
            sound = augment.amplified(sound, random.normal(0, shape.gain_db))
        views = augment.spec_augment(
            sound, random, self.spec_augment, shape.widest_masks, self.views
        )
        if self.chunk:  # a stream is flushed with silence, which must not sound like words
            frames = max(0, int(random.integers(-_MOST_SILENCE, _MOST_SILENCE)))
            return [with_silence(one, frames) for one in views]
        return views


def pad(arrays: list[Any], spare: int = 0) -> Padded:
    """Stack arrays, padding with zeros to the longest length plus `spare`."""
    lengths = np.array([len(one) for one in arrays])
    values = np.zeros((len(arrays), lengths.max() + spare, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, one in zip(values, arrays, strict=True):
        row[: len(one)] = one
    return Padded(torch.from_numpy(values), lengths)
