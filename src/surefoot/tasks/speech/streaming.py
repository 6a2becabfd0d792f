"""Transcribe audio that comes piece by piece, with a streaming model, in constant memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import BadExample, InputError, require
from surefoot.tasks.speech.audio.decode import RATES, Samples
from surefoot.tasks.speech.features import chunk_inputs
from surefoot.tasks.speech.features.fbank import OnlineFilterbank, with_silence
from surefoot.tasks.speech.models.forced_alignment import Emission
from surefoot.tasks.speech.models.presets import MEL_BINS, SAMPLE_RATE
from surefoot.tasks.speech.models.recognizer import EncoderOutput, require_finite
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.text.alignment import HOP
from surefoot.tasks.speech.text.words import Transcript, timed_words
from surefoot.tasks.speech.zipformer.context import Cache

_SEGMENT_FRAMES = 1500  # at 50 Hz
_LOUDEST = 8  # a decoder or a filter may overshoot 1, but not by this much


class Transcriber:
    """Takes samples at 16 kHz, or stored features. How they are cut does not change the result.

    After each segment of 30 seconds, the search commits to its best tokens and they are timed.
    """

    def __init__(self, model: Any, decoding: Decoding, timed: bool) -> None:
        self._model, self._decoding, self._timed = model, decoding, timed
        self._chunk, self._search = model.chunks.size, model.start_search(decoding)
        self._cache = Cache(torch.zeros(1, dtype=torch.int64, device=model.device))
        self._filterbank, self._features = OnlineFilterbank(), np.zeros((0, MEL_BINS), np.float32)
        self._samples, self._takes_features = 0, False
        self._chunks_in_segment, self._chunks_done = max(1, _SEGMENT_FRAMES // self._chunk), 0
        self._segment: list[Tensor] = []
        self._tokens: list[int] = []
        self._emissions: list[Emission] = []

    @property
    def text(self) -> str:
        return str(self._model.units.decode((*self._tokens, *self._search.best())))

    def accept(self, sound: Samples) -> None:
        self._takes_features = sound.ndim == 2
        self._samples += len(sound) * (HOP if self._takes_features else 1)
        self._encode(sound if self._takes_features else self._filterbank.accept(sound))

    def finish(self, offset: float = 0, speed: float = 1) -> Transcript:
        """Return the result. The audio began at `offset` seconds, and was played at `speed`."""
        tail, alignment = chunk_inputs.tail(self._chunk), self._model.alignment
        if self._takes_features:
            self._encode(with_silence(self._features[:0], tail))
        elif alignment.frames(self._samples):
            silence = np.zeros(tail * HOP + OnlineFilterbank.DELAY, np.float32)
            self._encode(self._filterbank.accept(silence))
        self._commit(is_end=True)
        last = self._samples // alignment.stride  # a late token may come in the silence
        heard = [
            one._replace(start=min(one.start, last - 1), end=min(one.end, last))
            for one in self._emissions
        ]
        step = alignment.stride / SAMPLE_RATE * speed
        return Transcript(self.text, timed_words(self._model.units, heard, offset, step))

    def _encode(self, features: Samples) -> None:
        features, model = np.concatenate([self._features, features]), self._model
        while ready := chunk_inputs.ready(len(features), self._chunk):
            if self._chunks_done and not self._chunks_done % self._chunks_in_segment:
                self._commit(is_end=False)
            count = min(
                ready, -self._chunks_done % self._chunks_in_segment or self._chunks_in_segment
            )
            given = torch.from_numpy(features[None, : chunk_inputs.needed(count, self._chunk)])
            lengths = np.array([given.shape[1]])
            x, _ = model.encoder(given.to(model.device), lengths, None, model.chunks, self._cache)
            require_finite(x)
            self._search.advance(model.searched(x[0], self._decoding))
            self._segment.append(x)
            self._chunks_done += count
            features = features[2 * self._chunk * count :]
        self._features = features

    def _commit(self, is_end: bool) -> None:
        self._tokens += (tokens := self._search.commit(is_end))
        if self._timed and tokens:
            x = torch.cat(self._segment, 1)
            segment = EncoderOutput(x, np.array([x.shape[1]]))
            first = self._chunks_done * self._chunk // 2 - x.shape[1]
            self._emissions += [
                one._replace(start=first + one.start, end=first + one.end)
                for one in self._model.align(segment, tokens, self._decoding.head)
            ]
        self._segment = []


class Stream:
    """One live recording. `Model.create_stream` returns it."""

    def __init__(
        self,
        transcriber: Transcriber,
        sample_rate: int,
        timed: bool,
        running: Callable[[], AbstractContextManager[None]],
    ) -> None:
        if sample_rate not in range(RATES[0], RATES[1] + 1):
            raise InputError(f"sample_rate is {sample_rate!r}. Give it in Hz, such as 16000.")
        self._transcriber, self._timed, self._running = transcriber, timed, running
        soxr = None if sample_rate == SAMPLE_RATE else require("soxr", "speech", "Resampling audio")
        self._resampler = soxr and soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        self._is_finished = False

    @property
    def text(self) -> str:
        """The transcript so far. Beam search may still revise its end."""
        return self._transcriber.text

    def accept(self, samples: Any) -> None:
        """Take the next piece, of any length: mono floats from -1 to 1, or 16-bit integers."""
        self._feed(_as_samples(samples), is_last=False)

    def finish(self) -> dict[str, Any]:
        """End the recording, and return its result as `predict` would."""
        self._feed(np.zeros(0, np.float32), is_last=True)
        with self._running():
            text, words = self._transcriber.finish()
        return {"text": text} | ({"words": words} if self._timed else {})

    def _feed(self, samples: Samples, is_last: bool) -> None:
        if self._is_finished:
            raise InputError("This stream is finished. Create another with create_stream.")
        self._is_finished = is_last
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, last=is_last)
        with self._running():
            self._transcriber.accept(samples.clip(-1, 1))


def _as_samples(given: Any) -> Samples:
    array, problem = np.asarray(given), None
    array = array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array
    is_int16 = array.dtype.name == "int16"
    if isinstance(given, bytes | bytearray):
        problem = 'These are bytes. Read them with numpy.frombuffer(data, "int16").'
    elif not (array.dtype.kind == "f" or is_int16):
        problem = f"These samples are {array.dtype.name}. Give floats from -1 to 1, or int16."
    elif array.ndim != 1:
        problem = f"These samples have the shape {array.shape}. Give one channel, or their mean."
    if problem:
        raise BadExample("wrong-type", problem)
    samples = array.astype(np.float32) / np.float32(32768 if is_int16 else 1)
    if not (np.abs(samples) <= _LOUDEST).all():
        message = "The samples have NaN, or are far outside -1 to 1. Divide 16-bit values by 32768."
        raise BadExample("wrong-scale", message)
    return samples
