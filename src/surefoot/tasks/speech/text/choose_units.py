"""Choose the units (the output vocabulary) of a new run.

For a Hugging Face model, the vocabulary also records how the model subsamples.
"""

import os
from pathlib import Path
from typing import Any

from surefoot.errors import InputError
from surefoot.tasks import huggingface
from surefoot.tasks.speech.models.presets import MODEL_HINT, PRESETS
from surefoot.tasks.speech.text import units
from surefoot.tasks.speech.text.tokenizer import SPECIAL
from surefoot.tasks.speech.text.units import Vocabulary
from surefoot.tasks.speech.whisper import units as whisper
from surefoot.tasks.vocab.build import Texts


def choose(
    model: str, given: str | None, size: int | None, earlier: Vocabulary | None, texts: Texts
) -> Vocabulary:
    """Reuse the `earlier` units, take a pretrained model's, build new ones, or read a file."""
    if earlier and not given:
        return earlier
    subsampling: dict[str, Any] = {}
    if model not in PRESETS:
        if not given and (pretrained := of_pretrained(model)):
            return pretrained
        if is_whisper(config := _config(model)):
            raise InputError(f"{model} keeps its own tokenizer. Unset options.units.")
        subsampling = _subsampling(config)
    kind = given or ("characters" if subsampling else "bpe")
    if kind in units.KINDS:
        return units.build(kind, size, texts) | subsampling
    return units.read(Path(os.path.expanduser(kind))) | subsampling


def of_pretrained(source: str) -> Vocabulary | None:
    """Return a Hugging Face model's units, or None if it has no CTC head."""
    if is_whisper(config := _config(source)):
        return whisper.vocabulary_of(source, config)
    if not any(name.endswith("ForCTC") for name in config.get("architectures") or ()):
        return None
    hint = "Choose new ones, as with --set options.units=characters"
    ids = huggingface.config_of(source, hint, "vocab.json")
    if not all(isinstance(number, int) for number in ids.values()):
        raise InputError(f"{source} has units for several languages. {hint}")
    size = config["vocab_size"]
    if any(number >= size and not SPECIAL.fullmatch(unit) for unit, number in ids.items()):
        raise InputError(
            f"The vocab.json of {source} does not fit the model: it has {len(ids):,} units, and "
            f"the model has {size:,} outputs. Restore the model's own file. Or: {hint}"
        )
    vocabulary = units.of_tokenizer(ids, size, config.get("pad_token_id", 0))
    return vocabulary | _subsampling(config) | {"pretrained": True}


def is_acoustic(config: dict[str, Any]) -> bool:
    """Return whether the config is that of Whisper or of a wav2vec2-like model."""
    return is_whisper(config) or ("conv_kernel" in config and "conv_stride" in config)


def is_whisper(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "whisper"


def _config(source: str) -> dict[str, Any]:
    if not is_acoustic(config := huggingface.config_of(source, MODEL_HINT)):
        raise InputError(
            f"{source} ({config.get('model_type')}) is not like Whisper or wav2vec2. {MODEL_HINT}"
        )
    return config


def _subsampling(config: dict[str, Any]) -> dict[str, Any]:
    layers = [*map(list, zip(config["conv_kernel"], config["conv_stride"], strict=True))]
    if config.get("add_adapter"):
        layers += [[1, config["adapter_stride"]]] * config["num_adapter_layers"]
    return {"convolutions": layers}
