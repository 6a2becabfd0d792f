"""Text for recordings of any length."""

from collections.abc import Iterator

import numpy as np

from surefoot.cuts import runs
from surefoot.tasks.speech.alignment import HOP
from surefoot.tasks.speech.audio import Clip, Samples
from surefoot.tasks.speech.batches import Collator, pad
from surefoot.tasks.speech.presets import RATE
from surefoot.tasks.speech.reader import length_of, sound_of
from surefoot.tasks.speech.recognizer import Heard, Recognizer
from surefoot.tensors import to_device

_LONGEST, _PAUSE = 3000, 20  # in hops. Attention's memory grows with the square of the length.
_SECONDS_IN_A_BATCH, _SECONDS_HELD = 100, 1000


def transcribe(
    model: Recognizer, collator: Collator, clips: list[Clip], head: str, beam: int
) -> list[str]:
    texts: list[list[str]] = [[] for _ in clips]
    held: list[tuple[int, Samples]] = []
    for number, clip in enumerate(clips):
        windows = _windows(sound_of(clip, collator.run_commands))
        held += [(number, one) for one in windows if model.alignment.frames(length_of(one))]
        seconds = np.array([length_of(sound) / RATE for _, sound in held])
        if held and (seconds.sum() >= _SECONDS_HELD or number == len(clips) - 1):
            found: dict[int, str] = {}
            for members in runs(seconds.argsort(kind="stable"), seconds, _SECONDS_IN_A_BATCH):
                inputs = pad([collator.as_input(held[member][1]) for member in members])
                heard = model(to_device(inputs, next(model.parameters()).device))
                found |= zip(members.tolist(), texts_of(model, heard, head, beam), strict=True)
            for member, (owner, _) in enumerate(held):
                texts[owner].append(found[member])
            held = []
    return [" ".join(filter(None, parts)) for parts in texts]


def texts_of(model: Recognizer, heard: Heard, head: str, beam: int) -> list[str]:
    if not heard.x.isfinite().all():
        raise FloatingPointError("the encoder's output is not finite")
    return [model.units.decode(tokens) for tokens in model.search(heard, head, beam)]


def _windows(sound: Samples) -> Iterator[Samples]:
    """Of at most 30 seconds, each cut at the quietest moment of its last third."""
    hop = HOP if sound.ndim == 1 else 1
    while len(sound) > _LONGEST * hop:
        start = 2 * _LONGEST // 3
        last = sound[start * hop : _LONGEST * hop]
        energy = np.square(last).reshape(-1, hop).sum(1) if hop > 1 else np.exp(last).sum(1)
        cut = start + np.convolve(energy, np.ones(_PAUSE), "valid").argmin() + _PAUSE // 2
        yield sound[: cut * hop]
        sound = sound[cut * hop :]
    yield sound
