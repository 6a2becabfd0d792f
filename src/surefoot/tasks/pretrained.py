"""What the tasks share about models of the transformers library."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError

from surefoot.errors import InputError, require
from surefoot.files import is_inside, read_json


def library(purpose: str) -> Any:
    transformers = require("transformers", "transformers", purpose)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers


@contextmanager
def loading(source: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except UnpicklingError as error:  # torch's own message advises running it
        raise InputError(
            f"Cannot load the model {source}: its weights are a pickle that is damaged or holds "
            "more than tensors. `surefoot ckpt convert` takes the tensors out, and runs nothing."
        ) from error
    except (OSError, ValueError, ImportError, RecursionError, SafetensorError) as error:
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
        return dict(read_json(file))


def load(kind: Any, source: str, **options: Any) -> Any:
    """`kind.from_pretrained`, with no code of the model's own. It would ask on standard input."""
    loaded = kind.from_pretrained(source, trust_remote_code=False, **options)
    templates = getattr(loaded, "chat_template", None)  # each is saved in a file of its name
    if isinstance(templates, dict) and not all(map(is_inside, templates)):
        raise ValueError("The name of a chat template leads out of the folder.")
    return loaded


def load_config(source: str, dropout: float | None = None) -> Any:
    config = load(library(f"The model {source}").AutoConfig, source)
    # Either may name a repository of kernels, which would be fetched and imported.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    if hasattr(config, "_experts_implementation"):
        config._experts_implementation = None
    for name, value in config.to_dict().items() if dropout is not None else ():
        if "drop" in name and isinstance(value, float) and not ("layerdrop" in name and dropout):
            setattr(config, name, dropout)
    return config


def embeddings(network: Any, tokenizer: Any, most: int) -> tuple[list[str], Any]:
    """The first tokens, which in most vocabularies are the commonest."""
    table = network.get_input_embeddings().weight[: min(most, len(tokenizer))]
    return list(map(str, tokenizer.convert_ids_to_tokens(list(range(len(table)))))), table
