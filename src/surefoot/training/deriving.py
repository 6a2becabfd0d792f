"""`ckpt average` and `ckpt convert`: a new model folder made from stored weights."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from surefoot import foreign
from surefoot.checkpoints import transforms
from surefoot.checkpoints.lazy import Weights
from surefoot.errors import InputError
from surefoot.files import creating, read_versioned, write_json
from surefoot.tasks.base import WEIGHTS
from surefoot.tasks.saved import ABOUT, FORMAT, write_about
from surefoot.training.sources import Source, matching, one_source, several_sources


def average(paths: Sequence[Path], last: int | None, best: int | None, out: Path) -> dict[str, Any]:
    if last and best:
        raise InputError("Give --last or --best, not both.")
    if len(paths) > 1 and not (last or best):
        found = [one_source(path) for path in paths]
    else:
        found = [source for path in paths for source in several_sources(path, last, best)]
    sources = list({source.name: _fitted(source) for source in found}.values())
    if len(sources) < 2:
        raise InputError(
            f"There is only {sources[0].name if sources else 'a model'} to average. Name more, or "
            "keep more checkpoints when training."
        )
    _refuse_other_labels(sources)
    notes = []
    if len(sources) < (wanted := (last or best or 0) * len(paths)):
        notes.append(f"There are only {len(sources)} checkpoints to take, not {wanted}.")
    weights = {source.name: source.weights for source in sources}
    result = _derive(sources[-1], out, lambda file: notes + transforms.average(weights, file), None)
    return {"sources": list(weights), "tensors": len(sources[-1].weights), **result}


def convert(path: Path, dtype: str, out: Path) -> dict[str, Any]:
    source = _fitted(one_source(path))
    result = _derive(source, out, partial(transforms.convert, source.weights, dtype), dtype)
    return {"sources": [source.name], "tensors": len(source.weights), **result}


def _derive(
    like: Source, out: Path, write: Callable[[Path], list[str]], dtype: str | None
) -> dict[str, Any]:
    """An `out` that ends in .safetensors gets the weights alone."""
    with creating(out) as draft:
        if out.suffix == ".safetensors":
            return {"notes": write(draft), "out": str(out), "bytes": draft.stat().st_size}
        draft.mkdir()
        for path in like.companions:
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, draft / path.name)
        is_adapter = (draft / "adapter_config.json").exists()
        file = draft / f"{'adapter_' * is_adapter}{WEIGHTS}"
        notes = write(file)
        if dtype and (draft / "config.json").exists():
            _record_dtype(draft / "config.json", dtype)
        if like.model:  # the scores were those of other weights
            write_about(draft, _about(like.model) | {"best": None})
        return {"notes": notes, "out": str(out / file.name), "bytes": file.stat().st_size}


def _fitted(source: Source) -> Source:
    """With the names that its model folder uses. If they are others, without that folder."""
    if not source.model:
        return source
    file = source.model / WEIGHTS
    wanted = list(foreign.read_weights(file) if file.exists() else ())
    names = matching(wanted, list(source.weights))
    if not wanted or len(names) < len(wanted) / 2:
        return Source(source.name, source.weights)
    if len(names) < len(wanted):  # transformers saves a few under old names, and loads either
        wrapper = next(key.removesuffix(name) for name, key in names.items())
        names = {key.removeprefix(wrapper): key for key in source.weights}
    readers = {name: partial(source.weights.__getitem__, key) for name, key in names.items()}
    return replace(source, weights=Weights(readers))


def _refuse_other_labels(sources: list[Source]) -> None:
    labels = {s.name: _about(s.model)["spec"].get("labels") for s in sources if s.model}
    first = next(iter(labels), "")
    if other := next((name for name in labels if labels[name] != labels[first]), None):
        raise InputError(f"{first} and {other} have different labels. Average runs of one model.")


def _about(model: Path) -> dict[str, Any]:
    return read_versioned(model / ABOUT, FORMAT)


def _record_dtype(file: Path, dtype: str) -> None:
    """transformers loads a model in the dtype that its config names."""
    config, name = json.loads(file.read_bytes()), str(transforms.DTYPES[dtype]).partition(".")[2]
    write_json(file, config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, name))
