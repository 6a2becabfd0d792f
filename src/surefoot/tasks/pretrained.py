"""What the tasks share about models of the transformers library."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from surefoot.errors import InputError, require


def library(purpose: str) -> Any:
    transformers = require("transformers", "transformers", purpose)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


@contextmanager
def loading(source: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = next(iter(str(error).strip().splitlines()), repr(error))
        raise InputError(f"Cannot load the model {source}: {reason} {way_out}") from error


def config_of(source: str, way_out: str, name: str = "config.json") -> dict[str, Any]:
    """Without importing torch or transformers."""
    file = Path(source) / name
    with loading(source, way_out):
        if not Path(source).exists():
            hub = require("huggingface_hub", "transformers", f"The model {source}")
            import_module("huggingface_hub.utils").disable_progress_bars()
            file = Path(hub.hf_hub_download(source, file.name))
        return dict(json.loads(file.read_bytes()))


def set_dropout(config: Any, rate: float | None) -> None:
    for name, value in config.to_dict().items() if rate is not None else ():
        if "drop" in name and isinstance(value, float) and not ("layerdrop" in name and rate):
            setattr(config, name, rate)


def embeddings(network: Any, tokenizer: Any, most: int) -> tuple[list[str], Any]:
    """The first tokens, which in most vocabularies are the commonest."""
    table = network.get_input_embeddings().weight[: min(most, len(tokenizer))]
    return list(map(str, tokenizer.convert_ids_to_tokens(list(range(len(table)))))), table
