"""Additive noise, gain and SpecAugment. All randomness comes from the caller's generator."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from surefoot.data import options
from surefoot.errors import BadExample, InputError
from surefoot.tasks.speech.audio import decode
from surefoot.tasks.speech.audio.clip import MAX_SAMPLES, Clip
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.audio.fingerprints import fingerprint
from surefoot.tasks.speech.features.windowing import LOG_FLOOR
from surefoot.tasks.speech.manifests import Manifests

_MAX_WARP, _MAX_MASKED_FRAMES, _MASKED_FRACTION = 80, 1000, 0.15
_MORE_MASKS_IN_VIEWS = 2.5


@dataclass(frozen=True)
class NoiseSource:
    """The recordings of options.noise, and how they are mixed in."""

    patterns: tuple[str, ...]
    manifests: Manifests
    run_commands: bool
    snr: tuple[float, float]
    probability: float

    def draw(self, random: Generator, length: int, rate: int) -> tuple[Samples, float] | None:
        """Return `length` samples of random noise and a noise-to-speech power ratio, or None."""
        if not self.patterns or random.random() >= self.probability:
            return None
        usable = self.survey()[0]
        clip, seconds = usable[random.integers(len(usable))]
        wanted = min(seconds, length / rate)
        start = clip.start + random.uniform(0, seconds - wanted) * clip.speed
        clip = clip._replace(start=start, duration=wanted * clip.speed)
        try:
            samples = decode.read(clip, rate, run_commands=self.run_commands)
        except BadExample as problem:  # the utterance is not at fault, so do not exclude it
            raise InputError(f"options.noise: {problem}") from None
        return np.resize(samples, length), 10 ** (-random.uniform(*self.snr) / 10)

    def digest(self) -> str:
        """Hash the content of the usable recordings, independently of their paths."""
        parts = [(fingerprint(clip), clip.start, clip.duration) for clip, _ in self.survey()[0]]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @lru_cache(2)  # noqa: B019 - a process has one of these
    def survey(self) -> tuple[list[tuple[Clip, float]], list[str]]:
        """Return the usable clips with their seconds, and a message for each unusable one."""
        usable, problems, rate = [], [], 1000
        with options.applied(options.current()) as notes:
            found = list(map(_in_a_file, self.manifests.everything(self.patterns)))
        for path, line, record in found:
            try:
                if isinstance(record, BadExample):
                    raise record
                blocks = decode.blocks(
                    record["clip"], rate, 1, self.run_commands, MAX_SAMPLES / rate
                )
                usable.append((record["clip"], sum(map(len, blocks)) / rate))
            except BadExample as problem:
                problems.append(f"{path}:{line}: {problem}")
        if not usable:
            raise InputError(f"options.noise has no usable audio. {' '.join(problems[:1])}")
        return usable, problems + notes


def _in_a_file(found: tuple[Path, int, Any]) -> tuple[Path, int, Any]:
    """Refuse noise that is embedded in a table, since all of it would stay in memory."""
    path, _, record = found
    if isinstance(record, dict) and record["clip"].embedded is not None:
        raise InputError(f"options.noise needs audio files. Extract the audio in {path}.")
    return found


def mix(speech: Samples, noise: Samples, power_ratio: float) -> Samples:
    """Add `noise`, scaled to `power_ratio` times the power of `speech`."""
    power = float(np.square(noise).mean())
    gain = math.sqrt(power_ratio * float(np.square(speech).mean()) / power) if power else 0
    return speech + np.float32(gain) * noise


def mix_features(speech: Samples, noise: Samples, power_ratio: float) -> Samples:
    """Mix log filterbanks as `mix` does samples, by adding their energies."""
    gain = (
        power_ratio * np.exp(speech, dtype=np.float64).sum() / np.exp(noise, dtype=np.float64).sum()
    )
    mixed: Samples = np.logaddexp(speech, noise + np.float32(math.log(gain)))
    return mixed


def amplified(features: Samples, decibels: float) -> Samples:
    """Return the log filterbanks of the same sound after a gain. Samples of zero stay so."""
    louder = np.maximum(features + np.float32(decibels * math.log(10) / 10), LOG_FLOOR)
    return np.where(features > LOG_FLOOR + 1e-3, louder, features)


def spec_augment(
    features: Samples, random: Generator, strength: float, widest: Sequence[int], views: int = 1
) -> list[Samples]:
    """Apply a time warp, and then mask each view apart, in frequency and in time.

    At strength 1, the time masks cover up to 15% of the frames, or 2.5 times that with two views.
    One mask then covers at most `widest`: frames, and bins.
    """
    if not strength or (views == 1 and random.random() >= 0.9):
        return [features] * views
    warped, fill = _time_warp(features, random), features.mean()
    in_time = strength * (_MORE_MASKS_IN_VIEWS if views > 1 else 1)
    limits = widest[0], round(widest[1] * strength)
    return [_masked(warped.copy(), random, *limits, in_time, fill) for _ in range(views)]


def _masked(
    features: Samples,
    random: Generator,
    most_frames: int,
    most_bins: int,
    in_time: float,
    fill: np.float32,
) -> Samples:
    frames, bins = features.shape
    for _ in range(2):
        width = random.integers(min(bins, most_bins + 1))
        start = random.integers(bins - width + 1)
        features[:, start : start + width] = fill
    budget = min(1, _MASKED_FRACTION * in_time) * frames
    masks = math.ceil(min(_MAX_MASKED_FRAMES, budget) / most_frames * max(1, in_time))
    for _ in range(masks):
        width = random.integers(min(most_frames, int(budget / masks)) + 1)
        start = random.integers(frames - width + 1)
        features[start : start + width] = fill
    return features


def _time_warp(features: Samples, random: Generator) -> Samples:
    """Move one frame, and stretch the features on each side to follow. The length is unchanged."""
    frames = len(features)
    max_shift = min(_MAX_WARP, frames // 8)  # so that neither side shrinks below half
    if not max_shift:
        return features
    centre = int(random.integers(2 * max_shift, frames - 2 * max_shift))
    moved = centre + int(random.integers(-max_shift, max_shift + 1))
    positions = np.interp(np.arange(frames), [0, moved, frames - 1], [0, centre, frames - 1])
    below = np.minimum(positions.astype(int), frames - 2)
    weight = (positions - below).astype(np.float32)[:, None]
    warped: Samples = features[below] * (1 - weight) + features[below + 1] * weight
    return warped
