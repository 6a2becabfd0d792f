"""Making, loading and saving the transformers model inside a `Translator`."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from surefoot.errors import InputError
from surefoot.tasks import huggingface
from surefoot.tasks.seq2seq.presets import MODEL_HINT, T5_FAMILY
from surefoot.tasks.vocab.remap import Rows, initialize
from surefoot.utils.files import write_json

_POSITIONS = 1024
_BEAM = 4
_TOKEN_SETTINGS = ("pad", "bos", "eos", "decoder_start", "forced_bos", "forced_eos")


def from_scratch(preset: dict[str, Any], tokenizer: Any, rows: int, dropout: float | None) -> Any:
    """Build a preset's untrained network."""
    settings = {
        "vocab_size": rows,
        "d_model": preset["width"],
        "dropout": preset["dropout"] if dropout is None else dropout,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "decoder_start_token_id": tokenizer.bos_token_id,
    }
    network = (_transformer if "heads" in preset else _lstm)(preset, settings)
    network.generation_config.num_beams = _BEAM
    return network


def _lstm(preset: dict[str, Any], settings: dict[str, Any]) -> Any:
    huggingface.library("The lstm preset")
    from surefoot.tasks.seq2seq.lstm import LstmConfig, LstmForConditionalGeneration

    network = LstmForConditionalGeneration(LstmConfig(layers=preset["layers"], **settings))
    network.initialize()
    return network


def _transformer(preset: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Build a Pegasus: the original Transformer with pre-norm, which trains stably."""
    transformers = huggingface.library("A Transformer")
    sizes = {"attention_heads": "heads", "ffn_dim": "feed_forward"}
    config = transformers.PegasusConfig(
        **settings,
        **{f"{side}_{k}": preset[v] for side in ("encoder", "decoder") for k, v in sizes.items()},
        encoder_layers=preset["layers"],
        decoder_layers=preset.get("decoder_layers", preset["layers"]),
        max_position_embeddings=_POSITIONS,
        activation_function="relu",
        scale_embedding=True,
        forced_eos_token_id=None,
    )
    network = transformers.PegasusForConditionalGeneration(config)
    for name, module in network.model.named_modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight, 0.5**0.5 if name.endswith("_proj") else 1)
    nn.init.normal_(network.get_input_embeddings().weight, std=preset["width"] ** -0.5)
    return network


def load(source: str, dropout: float | None = None) -> Any:
    """Load a pretrained encoder-decoder in fp32."""
    transformers = huggingface.library(f"The model {source}")
    import_module("surefoot.tasks.seq2seq.lstm")  # it registers itself with transformers
    with huggingface.loading(source, MODEL_HINT):
        network, _ = huggingface.load_network(
            transformers.AutoModelForSeq2SeqLM,
            source,
            config=huggingface.load_config(source, dropout),
            dtype=torch.float32,
        )
    for name, module in network.named_modules():  # loading unfreezes sinusoidal positions
        if "Sinusoidal" in type(module).__name__ and name:
            module.requires_grad_(False)
    return network


def checkpoint_activations(network: Any) -> None:
    if not network.supports_gradient_checkpointing:
        raise InputError(
            "This model cannot checkpoint its activations. Unset options.checkpoint_activations, "
            "and lower batch.micro to save memory."
        )
    newer = getattr(network, "activation_checkpointing_enable", None)
    (newer or network.gradient_checkpointing_enable)({"use_reentrant": False})


def is_tied(network: Any) -> bool:
    return network.get_output_embeddings().weight is network.get_input_embeddings().weight


def save(network: Any, tokenizer: Any, folder: Path) -> None:
    """Save the model so that plain `from_pretrained` can load it."""
    if network.config.model_type == "marian":  # an export for CTranslate2 changes its positions
        network._keys_to_ignore_on_save = None
    huggingface.save_network(network, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if network.config.model_type in T5_FAMILY and not is_tied(network):
        # transformers 5 writes that every T5 is tied, and other readers would believe it.
        config = json.loads((folder / "config.json").read_bytes())
        scaled = getattr(network.config, "scale_decoder_outputs", False)
        write_json(folder / "config.json", config | {"tie_word_embeddings": scaled})


def change_tokenizer(network: Any, old: Any, new: Any, size: int) -> tuple[Rows, dict[str, int]]:
    """Resize the network for the tokenizer `new`. Return the row mapping and the token axes.

    Tensors change in place, so tied tensors stay tied and untied ones stay untied.
    """
    embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
    if len(head.weight) != len(embeddings.weight):
        raise InputError("This model has a vocabulary for each side. Only a shared one can change.")
    rows = Rows.between(old, new, len(embeddings.weight), size)
    modules = token_modules(network)
    axes = {parameter: 0 for module in modules for parameter in module.parameters()}
    if hasattr(network, "final_logits_bias"):
        axes[network.final_logits_bias] = 1
    for tensor, axis in axes.items():
        tensor.data = rows.carry_weights(tensor.data, axis)
    head.out_features = size
    for module in modules - {head}:
        module.num_embeddings = size
        module.padding_idx = None if module.padding_idx is None else new.pad_token_id
    _update_token_ids(
        network, {before: after for after, before in rows.kept.items()}, old, new, size
    )
    named = network.state_dict(keep_vars=True).items()
    return rows, {name: axes[tensor] for name, tensor in named if tensor in axes}


def initialize_rows(network: Any, tokenizer: Any, tokens: dict[str, list[str]]) -> None:
    """Initialise the embeddings of new tokens. `tokens` gives each one's subwords."""
    ids = tokenizer.get_vocab()
    subword_ids = {
        ids[t]: [ids[one] for one in subwords if one in ids] for t, subwords in tokens.items()
    }
    for table in {module.weight for module in token_modules(network)} if subword_ids else ():
        initialize(table, subword_ids)


def token_modules(network: Any) -> set[Any]:
    """Return the modules that have a row for each token: the embeddings and the output head."""
    parts = network, network.get_encoder(), network.get_decoder()
    return {network.get_output_embeddings(), *(one.get_input_embeddings() for one in parts)}


def _update_token_ids(network: Any, moved: dict[int, int], old: Any, new: Any, size: int) -> None:
    """Update the token ids and vocabulary sizes in the network's configs."""

    def renumbered(value: Any) -> Any:
        if isinstance(value, list):
            return [one for one in map(renumbered, value) if one not in (None, [])] or None
        return moved.get(value)

    for config in network.config, network.generation_config:
        lists = "bad_words_ids", "suppress_tokens"
        for name in (*(f"{role}_token_id" for role in _TOKEN_SETTINGS), *lists):
            if getattr(config, name, None) is not None:
                setattr(config, name, renumbered(getattr(config, name)))
        forced = getattr(config, "forced_bos_token_id", None)
        if (
            forced is not None
            and forced in map(moved.get, old("a").input_ids)
            and forced not in new("a").input_ids
        ):
            config.forced_bos_token_id = None  # targets no longer begin with it
    for name in ("vocab_size", "decoder_vocab_size"):
        if hasattr(network.config, name):
            setattr(network.config, name, size)
