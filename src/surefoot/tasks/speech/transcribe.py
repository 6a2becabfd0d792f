"""Transcribe recordings of any length, window by window, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot.tasks.speech.audio.clip import Clip
from surefoot.tasks.speech.audio.decode import Samples, blocks
from surefoot.tasks.speech.collate import Collator, pad
from surefoot.tasks.speech.data_format import num_samples
from surefoot.tasks.speech.features.lhotse import read_features
from surefoot.tasks.speech.features.windowing import windows_in
from surefoot.tasks.speech.manifests.embedded import with_audio
from surefoot.tasks.speech.models.presets import SAMPLE_RATE
from surefoot.tasks.speech.models.recognizer import EncoderOutput, Recognizer, require_finite
from surefoot.tasks.speech.search.base import Tokens
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.streaming import Transcriber
from surefoot.tasks.speech.text.words import Transcript, timed_words
from surefoot.utils.batching import split_by_size
from surefoot.utils.tensors import to_device

_SECONDS_IN_A_BATCH, _SECONDS_BUFFERED = 100, 1000


class _Window(NamedTuple):
    clip: int
    offset: float
    """Where it starts in its recording, in seconds."""
    sound: Samples


def transcribe(
    model: Recognizer,
    collator: Collator,
    clips: list[Clip],
    decoding: Decoding,
    timed: bool = False,
) -> list[Transcript]:
    """Return the transcript of each clip. Windows are batched by length, across clips."""
    if model.chunks:
        return [_streamed(model, clip, collator.run_commands, decoding, timed) for clip in clips]
    parts: list[list[Transcript]] = [[] for _ in clips]
    for windows in _windows(model, clips, collator.run_commands):
        seconds = np.array([num_samples(one.sound) / SAMPLE_RATE for one in windows])
        found: dict[int, Transcript] = {}
        for members in split_by_size(seconds.argsort(kind="stable"), seconds, _SECONDS_IN_A_BATCH):
            inputs = pad([collator.as_input(windows[member].sound) for member in members])
            encoded = model(to_device(inputs, model.device))
            for row, tokens in enumerate(_search(model, encoded, decoding)):
                window, words = windows[members[row]], []
                if timed and tokens:
                    emissions = model.align(model.row(encoded, row), tokens, decoding.head)
                    step = model.alignment.stride / SAMPLE_RATE * clips[window.clip].speed
                    words = timed_words(model.units, emissions, window.offset, step)
                found[members[row]] = Transcript(model.units.decode(tokens), words)
        for member, window in enumerate(windows):
            parts[window.clip].append(found[member])
    return [
        Transcript(" ".join(p.text for p in some if p.text), [w for p in some for w in p.words])
        for some in parts
    ]


def _streamed(
    model: Recognizer, clip: Clip, run_commands: bool, decoding: Decoding, timed: bool
) -> Transcript:
    transcriber = Transcriber(model, decoding, timed)
    for block in _blocks(clip, run_commands):
        transcriber.accept(block)
    return transcriber.finish(clip.start, clip.speed)


def _blocks(clip: Clip, run_commands: bool) -> Iterable[Samples]:
    if clip.features:
        return [read_features(clip)]
    return blocks(with_audio(clip), SAMPLE_RATE, 1, run_commands)


def _windows(model: Recognizer, clips: list[Clip], run_commands: bool) -> Iterator[list[_Window]]:
    """Yield groups of windows, each large enough to be worth sorting by length."""
    buffered, samples = [], 0
    for number, clip in enumerate(clips):
        offset = clip.start
        for window in windows_in(_blocks(clip, run_commands)):
            if model.alignment.frames(length := num_samples(window)):
                buffered.append(_Window(number, offset, window))
                if (samples := samples + length) >= _SECONDS_BUFFERED * SAMPLE_RATE:
                    yield buffered
                    buffered, samples = [], 0
            offset += length / SAMPLE_RATE * clip.speed
    if buffered:
        yield buffered


def decode_texts(model: Recognizer, encoded: EncoderOutput, decoding: Decoding) -> list[str]:
    """Decode a batch of encoder outputs to text."""
    return [model.units.decode(tokens) for tokens in _search(model, encoded, decoding)]


def _search(model: Recognizer, encoded: EncoderOutput, decoding: Decoding) -> list[Tokens]:
    require_finite(encoded.x)
    return model.search(encoded, decoding)
