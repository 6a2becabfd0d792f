"""The models that are trained from scratch, and the settings that suit a corpus."""

import math
from typing import Any

from surefoot.utils.units import power_of_two

T5_FAMILY = ("t5", "mt5", "umt5", "longt5")
LSTM_TYPE = "surefoot-lstm"
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "width": 128,
        "layers": 2,
        "decoder_layers": 4,
        "heads": 4,
        "feed_forward": 512,
        "dropout": 0.1,
    },
    "small": {"width": 256, "layers": 6, "heads": 4, "feed_forward": 1024, "dropout": 0.1},
    "base": {"width": 512, "layers": 6, "heads": 8, "feed_forward": 2048, "dropout": 0.1},
    "lstm": {"width": 512, "layers": 2, "dropout": 0.3},
}
MODEL_HINT = f"Give a preset ({', '.join(PRESETS)}), or an encoder-decoder's name or folder."
VOCABULARY_SIZES = {"tiny": 4000, "small": 16_000, "base": 32_000, "lstm": 8000}
_LEARNING_RATES = {"tiny": 3e-3, "small": 1.5e-3, "base": 7e-4, "lstm": 2e-3}
_EPOCHS_TO_DECAY = 5  # in which weight decay alone would shrink a weight by a factor of e
_LARGEST_BATCH = {"tiny": 4096, "small": 16_384, "base": 65_536, "lstm": 8192}


def scratch_defaults(preset: str, tokens: float) -> dict[str, Any]:
    """Return a preset's settings: 20 epochs, fewer past 50M tokens, more for a small corpus."""
    batch = power_of_two(tokens / 400, 1024, _LARGEST_BATCH[preset])
    epochs = max(min(20, math.ceil(1e9 / tokens)), min(100, math.ceil(500 * batch / tokens)))
    lr = _LEARNING_RATES[preset]
    decay = batch / (lr * _EPOCHS_TO_DECAY * tokens)
    return {
        "batch.size": batch,
        "train.epochs": epochs,
        "optim.lr": lr,
        "optim.warmup": 0.1,
        "optim.beta2": 0.98,
        "optim.weight_decay": round(min(0.1, max(0.01, decay)), 2),
    }


def fine_tuning_defaults(model_type: str | None, tokens: float) -> dict[str, Any]:
    """Return fine-tuning settings. T5's weights are large, so it takes a higher learning rate."""
    return {
        "batch.size": power_of_two(tokens / 256, 512, 8192),
        "train.epochs": 1 if tokens > 5e7 else 3,
        "optim.lr": 3e-4 if model_type in T5_FAMILY else 3e-5,
    }
