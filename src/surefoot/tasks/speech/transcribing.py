"""Text for recordings of any length."""

import numpy as np

from surefoot.cuts import runs
from surefoot.tasks.speech.audio import Clip, Samples
from surefoot.tasks.speech.batches import Collator, pad
from surefoot.tasks.speech.hearing import windows_of
from surefoot.tasks.speech.presets import RATE
from surefoot.tasks.speech.reader import length_of, sound_of
from surefoot.tasks.speech.recognizer import Heard, Recognizer
from surefoot.tensors import to_device

_SECONDS_IN_A_BATCH, _SECONDS_HELD = 100, 1000


def transcribe(
    model: Recognizer, collator: Collator, clips: list[Clip], head: str, beam: int
) -> list[str]:
    texts: list[list[str]] = [[] for _ in clips]
    held: list[tuple[int, Samples]] = []
    for number, clip in enumerate(clips):
        windows = windows_of(sound_of(clip, collator.run_commands))
        held += [(number, one) for one in windows if model.alignment.frames(length_of(one))]
        seconds = np.array([length_of(sound) / RATE for _, sound in held])
        if held and (seconds.sum() >= _SECONDS_HELD or number == len(clips) - 1):
            found: dict[int, str] = {}
            for members in runs(seconds.argsort(kind="stable"), seconds, _SECONDS_IN_A_BATCH):
                inputs = pad([collator.as_input(held[member][1]) for member in members])
                heard = model(to_device(inputs, model.device))
                found |= zip(members.tolist(), texts_of(model, heard, head, beam), strict=True)
            for member, (owner, _) in enumerate(held):
                texts[owner].append(found[member])
            held = []
    return [" ".join(filter(None, parts)) for parts in texts]


def texts_of(model: Recognizer, heard: Heard, head: str, beam: int) -> list[str]:
    if not heard.x.isfinite().all():
        raise FloatingPointError("the encoder's output is not finite")
    return [model.units.decode(tokens) for tokens in model.search(heard, head, beam)]
