"""Load any transformers model in fp32, with sample inputs for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from surefoot.errors import InputError
from surefoot.fp16 import samples
from surefoot.fp16.samples import Inputs
from surefoot.tasks import huggingface
from surefoot.tasks.base import refuse_serving_export
from surefoot.tasks.model_folder import METADATA_FILE, SavedModel
from surefoot.tasks.vocab import tokenizer
from surefoot.utils.run_paths import MODEL

MODEL_HINT = "Give a Hugging Face name, a model's folder, or a run."
_OPTIONAL_WEIGHTS = ("masked_spec_embed", "pooler")  # published models lack them
_OPTIONS = ("source", "target", "prefix")


@dataclass(frozen=True)
class LoadedModel:
    """A model to audit or repair, with its inputs."""

    name: str
    network: Any
    tokenizer: Any
    inputs: list[Inputs]
    """Batches of one example, so that there is no padding."""
    notes: list[str]
    saved: SavedModel | None
    """Set if Surefoot trained the model."""


def load(name: str, data: str | None, overrides: Mapping[str, Any]) -> LoadedModel:
    """Load a model and its inputs.

    `overrides` say how to read `data`, and default to training's.
    """
    given = {key.removeprefix("options."): str(value) for key, value in overrides.items()}
    if unknown := sorted(given.keys() - set(_OPTIONS)):
        raise InputError(
            f"{unknown[0]} does not apply here. Set options.{', options.'.join(_OPTIONS)}."
        )
    ours = any((Path(name) / part / METADATA_FILE).is_file() for part in ("", MODEL))
    saved = SavedModel.find(Path(name)) if ours else None
    source, options = str(saved.folder) if saved else name, dict(given)
    if saved:
        refuse_serving_export(Path(name), saved.spec)
        saved.refuse_damage()
        options = {k: v for k in _OPTIONS if (v := saved.task_config.arguments.get(k))} | given
    network = load_network(source)
    try:
        text_tokenizer = tokenizer.load(source)
    except InputError:
        if data and not data.endswith(".safetensors") and network.main_input_name == "input_ids":
            raise
        text_tokenizer = None
    if text_tokenizer is not None and network.main_input_name == "input_ids":
        huggingface.check_tokenizer_fits(network, text_tokenizer, source)
    inputs, notes = samples.make(network, text_tokenizer, source, data, options)
    return LoadedModel(name, network, text_tokenizer, inputs, notes, saved)


def load_network(source: str) -> Any:
    """Load with eager attention, so that attention scores are measured and can overflow."""
    transformers = huggingface.library(f"The model {source}")
    with huggingface.loading(source, MODEL_HINT):
        config = huggingface.load_config(source)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        mapping = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        kind = next(filter(None, named), mapping.get(type(config), transformers.AutoModel))
        network, _ = huggingface.load_network(
            kind,
            source,
            _OPTIONAL_WEIGHTS,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
        )
    return network.eval().requires_grad_(False)
