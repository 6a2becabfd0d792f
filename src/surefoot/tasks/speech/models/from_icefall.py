"""Import an icefall checkpoint, to start a run from it or to convert it to a model folder."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from surefoot.errors import InputError
from surefoot.tasks.base import Spec
from surefoot.tasks.mixins import ImportedWeights
from surefoot.tasks.speech.models.presets import PRESETS, STREAMING
from surefoot.tasks.speech.text import units
from surefoot.tasks.speech.zipformer import icefall

_PER_TOKEN_WEIGHTS = (
    "ctc.",
    "transducer.decoder.embedding.",
    "transducer.simple_",
    "transducer.output.",
)
_LOSSES = {(True, False): "ctc", (False, True): "transducer", (True, True): "both"}


def import_weights(
    state_dict: Mapping[str, Tensor], path: Path, spec: Spec | None, units_file: str | None
) -> ImportedWeights | None:
    """Return an icefall model's weights and spec, or None if it is not icefall's.

    Without a `spec`, the model will be used without training, so its own units must be found.
    """
    if not icefall.recognises(state_dict):
        return None
    shape, weights = icefall.translate(state_dict)
    if spec and spec.get("shape", {}).get("causal"):
        shape = shape.streaming()
    heads = [weights.get(f"{head}.output.bias") for head in ("ctc", "transducer")]
    size = next((len(bias) for bias in heads if bias is not None), 0)
    notes = ["It is an icefall Zipformer2, and the model takes its sizes."]
    vocabulary = spec["vocabulary"] if spec else _find_units(path, units_file, size)
    if spec and not units_file:
        weights = {
            name: one for name, one in weights.items() if not name.startswith(_PER_TOKEN_WEIGHTS)
        }
        notes.append("To keep its per-token weights, name its bpe.model: --set options.units=FILE")
    elif size != len(vocabulary["tokens"]):
        raise InputError(
            f"{path} has {size:,} tokens, and {units_file} has {len(vocabulary['tokens']):,}. "
            "Give the bpe.model or tokens.txt that it was trained with."
        )
    own = {"shape": asdict(shape), "vocabulary": vocabulary, "trained": True}
    nearest = "medium" + STREAMING * shape.causal
    name = next((name for name, one in PRESETS.items() if one == shape), nearest)
    loss = _LOSSES.get((heads[0] is not None, heads[1] is not None), "ctc")  # it may have no head
    arguments: dict[str, object] = {"model": name, "loss": loss}
    if loss != "ctc":
        arguments["max_symbols_per_frame"] = 1  # as icefall decodes it
    return ImportedWeights((spec or {"dropout": None}) | own, weights, arguments, " ".join(notes))


def _find_units(path: Path, given: str | None, size: int) -> units.Vocabulary:
    """Read the given units file, or find one of `size` tokens near the checkpoint."""
    if given:
        return units.read(Path(given).expanduser())
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    recipes = (above / "data" for above in list(folder.parents)[:2])
    folders = [folder, *(one for data in recipes for one in sorted(data.glob("lang*")))]
    files = (one_folder / name for one_folder in folders for name in ("bpe.model", "tokens.txt"))
    found = [
        one for file in files if file.is_file() and len((one := units.read(file))["tokens"]) == size
    ]
    if not found or any(one["tokens"] != found[0]["tokens"] for one in found):
        raise InputError(
            f"{path} is an icefall model of {size:,} tokens. Name them with --set "
            "options.units=bpe.model, or give an --out that ends in .safetensors for bare weights."
        )
    return found[0]
