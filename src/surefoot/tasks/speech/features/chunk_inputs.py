"""The filterbank frames that a streaming model encodes. A chunk's size is in frames at 50 Hz.

A stream ends with silence, so that its last words are in a whole chunk. So it is in sherpa-onnx.
"""

import numpy as np

from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.features.fbank import filterbank, with_silence
from surefoot.tasks.speech.text.alignment import HOP
from surefoot.tasks.speech.zipformer.subsampling import LOOKAHEAD


def tail(chunk: int) -> int:
    """Return the frames of silence at the end: 0.66 s for chunks of 320 ms."""
    return 2 * chunk + 34


def ready(frames: int, chunk: int) -> int:
    """Return how many chunks can be encoded with this many frames."""
    return max(0, (frames - LOOKAHEAD - 1) // (2 * chunk))


def needed(count: int, chunk: int) -> int:
    """Return the frames that the encoder takes for `count` chunks."""
    return 2 * chunk * count + LOOKAHEAD


def whole_chunks(sound: Samples, chunk: int) -> Samples:
    """Return the frames that a stream would encode for these samples or stored features."""
    if sound.ndim == 1:
        features = filterbank(np.pad(sound, (0, tail(chunk) * HOP)))
    else:
        features = with_silence(sound, tail(chunk))
    return features[: needed(ready(len(features), chunk), chunk)]
