"""Kaldi's log mel filterbanks, with the options of Lhotse and icefall.

The window and the filters come from kaldi-native-fbank. Applying them to all frames at once is
several times as fast as its frame-by-frame extractor.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from surefoot.errors import require
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.features.windowing import LOG_FLOOR, fbank_options
from surefoot.tasks.speech.models.presets import MEL_BINS
from surefoot.tasks.speech.text.alignment import HOP

_WINDOW, _FFT, _PREEMPHASIS = 400, 512, 0.97
_OVERHANG = (_WINDOW - HOP) // 2
_FLOOR = float(np.finfo(np.float32).eps)


def filterbank(samples: Samples) -> Samples:
    """Return features [frames, bins] for samples in [-1, 1] at 16 kHz."""
    if not (count := (len(samples) + HOP // 2) // HOP):
        return np.zeros((0, MEL_BINS), np.float32)
    return _features(np.pad(samples, (_OVERHANG, _WINDOW), "symmetric"), count)


def with_silence(features: Samples, frames: int) -> Samples:
    """Append the frames that samples of zero would give."""
    return np.pad(features, ((0, frames), (0, 0)), constant_values=LOG_FLOOR)


class OnlineFilterbank:
    """Gives the frames of `filterbank` as soon as their samples have come."""

    DELAY = _WINDOW // 2
    """The samples by which its frames lag behind those that `filterbank` counts."""

    def __init__(self) -> None:
        self._samples, self._has_begun = np.zeros(0, np.float32), False

    def accept(self, samples: Samples) -> Samples:
        samples = np.concatenate([self._samples, samples])
        if not self._has_begun and len(samples) >= _OVERHANG:
            samples, self._has_begun = np.pad(samples, (_OVERHANG, 0), "symmetric"), True
        count = max(0, (len(samples) - _WINDOW) // HOP + 1)
        self._samples = samples[count * HOP :]
        return _features(samples, count) if count else np.zeros((0, MEL_BINS), np.float32)


def _features(samples: Samples, count: int) -> Samples:
    window, filters = _tables()
    frames = np.lib.stride_tricks.sliding_window_view(samples, _WINDOW)[::HOP][:count]
    frames = frames - frames.mean(1, keepdims=True)
    padded = np.zeros((count, _FFT), np.float32)  # the window is 0 at the first sample
    padded[:, 1:_WINDOW] = (frames[:, 1:] - np.float32(_PREEMPHASIS) * frames[:, :-1]) * window[1:]
    with torch.autocast("cpu", enabled=False):
        spectrum = torch.view_as_real(torch.fft.rfft(torch.from_numpy(padded))).square_()
        energies = (spectrum[..., 0] + spectrum[..., 1]) @ filters
        return energies.clamp_(min=_FLOOR).log_().numpy()


@cache
def _tables() -> tuple[Samples, Tensor]:
    """Return the window, and the mel filters [FFT bins, mel bins]."""
    options, library = (
        fbank_options(),
        require("kaldi_native_fbank", "speech", "Computing filterbanks"),
    )
    window = np.array(library.FeatureWindowFunction(options.frame_opts).window, np.float32)
    filters = library.MelBanks(options.mel_opts, options.frame_opts).get_matrix()
    return window, torch.from_numpy(np.ascontiguousarray(filters.T))
