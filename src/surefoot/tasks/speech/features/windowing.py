"""Split long recordings into windows, and hold the filterbank options. Needs no torch."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ....errors import require
from ..audio.decode import Samples
from ..models.presets import MEL_BINS
from ..text.alignment import HOP

LOG_FLOOR = np.log(np.finfo(np.float32).eps)
"""The filterbank value of samples of zero."""
_MAX_FRAMES, _PAUSE_FRAMES = 3000, 20  # attention's memory is quadratic in the length


def fbank_options() -> Any:
    """Return kaldi-native-fbank options that match Lhotse's and icefall's."""
    options = require("kaldi_native_fbank", "speech", "Computing filterbanks").FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = MEL_BINS, -400
    return options


def split_windows(sound: Samples) -> Iterator[Samples]:
    """Yield windows of at most 30 seconds, each ending at the quietest point of its last third."""
    hop = HOP if sound.ndim == 1 else 1
    while len(sound) > _MAX_FRAMES * hop:
        start = 2 * _MAX_FRAMES // 3
        last = sound[start * hop : _MAX_FRAMES * hop]
        energy = np.square(last).reshape(-1, hop).sum(1) if hop > 1 else np.exp(last).sum(1)
        cut = (
            start
            + np.convolve(energy, np.ones(_PAUSE_FRAMES), "valid").argmin()
            + _PAUSE_FRAMES // 2
        )
        yield sound[: cut * hop]
        sound = sound[cut * hop :]
    yield sound


def windows_in(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Yield the windows of the concatenated blocks, holding only one block at a time."""
    rest: list[Samples] = []
    for block in blocks:
        *complete, last = split_windows(np.concatenate([*rest, block]))
        yield from complete
        rest = [last]
    yield from rest
