"""Zipformer2 model sizes, and the default training settings for each."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

SAMPLE_RATE, MEL_BINS = 16_000, 80
MODEL_HINT = (
    "Give tiny, small, medium or large, one of those with -streaming, or the name or folder of "
    "Whisper or of a Hugging Face CTC model."
)
STREAMING = "-streaming"
_USUAL_LEVEL = -7.0


@dataclass(frozen=True)
class Shape:
    """The dimensions of a Zipformer2, and how it is augmented. Saved models store the field names.

    Each list has an item per encoder stack, except `channels`, which is for the subsampling
    convolutions.
    """

    layers: list[int]
    width: list[int]
    feed_forward: list[int]
    unmasked: list[int]
    downsampling: list[int] = field(default_factory=lambda: [1, 2, 4, 8, 4, 2])
    heads: list[int] = field(default_factory=lambda: [4, 4, 4, 8, 4, 4])
    kernel: list[int] = field(default_factory=lambda: [31, 31, 15, 15, 15, 31])
    query: list[int] = field(default_factory=lambda: [32] * 6)
    value: list[int] = field(default_factory=lambda: [12] * 6)
    position: int = 4
    position_width: int = 48
    channels: list[int] = field(default_factory=lambda: [8, 32, 128])
    decoder: int = 512
    joiner: int = 512
    context: int = 2
    monotonic: bool = False
    """Whether the transducer emits exactly one token or blank per frame."""
    centred: bool = False
    """Whether each utterance's mean is subtracted from its filterbanks."""
    skips_silence: bool = False
    """Whether that mean leaves out digital silence."""
    causal: bool = False
    """Whether it streams: its attention and convolutions see nothing beyond the chunk."""
    chunk_sizes: list[int | None] = field(default_factory=lambda: [16, 32, 64, None])
    """What a streaming model draws from in training, in frames at 50 Hz. None is no limit."""
    level: float = 0
    """What the encoder subtracts from every filterbank value."""
    widest_masks: list[int] = field(default_factory=lambda: [100, 27])
    """SpecAugment's, in frames and in bins."""
    gain_db: float = 0
    """The standard deviation of the gain that training applies to each utterance."""

    def streaming(self) -> "Shape":
        """Return the streaming version of this shape.

        A stream has no utterance mean. So `tiny` subtracts a fixed level instead, and it trains at
        many volumes, and on short chunks only.
        """
        small: dict[str, Any] = {"level": _USUAL_LEVEL, "gain_db": 6.5, "chunk_sizes": [16, 32]}
        shape = replace(self, **small) if self.centred else self
        return replace(shape, causal=True, centred=False, skips_silence=False)


PRESETS = {
    "tiny": Shape(
        layers=[1] * 3,
        width=[96] * 3,
        feed_forward=[192] * 3,
        unmasked=[96] * 3,
        downsampling=[2, 4, 2],
        heads=[2] * 3,
        kernel=[15, 7, 15],
        query=[16] * 3,
        value=[12] * 3,
        channels=[4, 16, 16],
        decoder=64,
        joiner=128,
        context=1,
        monotonic=True,
        centred=True,
        skips_silence=True,
        widest_masks=[15, 12],  # wider ones hide whole words, and a small corpus is then memorised
    ),
    "small": Shape(
        layers=[2] * 6,
        width=[192, 256, 256, 256, 256, 256],
        feed_forward=[512, 768, 768, 768, 768, 768],
        unmasked=[192] * 6,
    ),
    "medium": Shape(
        layers=[2, 2, 3, 4, 3, 2],
        width=[192, 256, 384, 512, 384, 256],
        feed_forward=[512, 768, 1024, 1536, 1024, 768],
        unmasked=[192, 192, 256, 256, 256, 192],
    ),
    "large": Shape(
        layers=[2, 2, 4, 5, 4, 2],
        width=[192, 256, 512, 768, 512, 256],
        feed_forward=[512, 768, 1536, 2048, 1536, 768],
        unmasked=[192, 192, 256, 320, 256, 192],
    ),
}
PRESETS |= {name + STREAMING: shape.streaming() for name, shape in PRESETS.items()}


def defaults(model: str, seconds: float) -> dict[str, Any]:
    """Return the default settings for `model`, given `seconds` of training audio."""
    if model not in PRESETS:
        size = min(200, max(16, round(math.sqrt(seconds) / 2)))
        return {"batch.size": size, "train.epochs": 5, "optim.lr": 3e-5, "optim.warmup": 0.1}
    scratch = {"optim.name": "scaled-adam", "optim.clip_norm": 0}
    if (model := model.removesuffix(STREAMING)) == "tiny":
        size = min(48, max(16, round(1.2 * math.sqrt(seconds))))
        epochs = max(1, min(150, round(500_000 / seconds)))
        return scratch | {"batch.size": size, "train.epochs": epochs, "optim.lr": 0.06}
    return scratch | {
        "batch.size": min(1000, max(60, round(math.sqrt(seconds)))),
        "train.epochs": 30,
        "optim.lr": 0.04 if model == "small" else 0.045,
        "optim.schedule": "eden",
    }
