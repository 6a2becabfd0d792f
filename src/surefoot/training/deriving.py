"""`ckpt average` and `ckpt convert`: a new model folder made from stored weights."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from surefoot import foreign
from surefoot.checkpoints import transforms
from surefoot.errors import InputError
from surefoot.files import creating, read_versioned, write_json
from surefoot.tasks.base import WEIGHTS
from surefoot.tasks.saved import ABOUT, FORMAT, write_about
from surefoot.training.sources import Source, one_source, several_sources


def average(paths: Sequence[Path], last: int | None, best: int | None, out: Path) -> dict[str, Any]:
    if last and best:
        raise InputError("Give --last or --best, not both.")
    if len(paths) > 1 and not (last or best):
        found = [one_source(path) for path in paths]
    else:
        found = [source for path in paths for source in several_sources(path, last, best)]
    sources = list({source.name: source for source in found}.values())
    if len(sources) < 2:
        raise InputError(
            f"There is only {sources[0].name if sources else 'a model'} to average. Name more, or "
            "keep more checkpoints when training."
        )
    _refuse_other_labels(sources)
    notes = []
    if len(sources) < (wanted := (last or best or 0) * len(paths)):
        notes.append(f"There are only {len(sources)} checkpoints to take, not {wanted}.")
    weights, (like, names) = {s.name: s.weights for s in sources}, _fitted(sources[-1])
    result = _derive(like, out, lambda file: notes + transforms.average(weights, names, file), None)
    return {"sources": list(weights), "tensors": len(names), **result}


def convert(path: Path, dtype: str, out: Path) -> dict[str, Any]:
    source, names = _fitted(one_source(path))
    result = _derive(
        source, out, lambda f: transforms.convert(source.weights, names, dtype, f), dtype
    )
    return {"sources": [source.name], "tensors": len(names), **result}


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


def _fitted(source: Source) -> tuple[Source, dict[str, str]]:
    """With its name for each tensor to write, and without a model folder that has others."""
    same = {name: name for name in source.weights}
    if not source.model:
        return source, same
    file = source.model / WEIGHTS
    wanted = set(foreign.read_weights(file) if file.exists() else ())
    if wanted and wanted <= same.keys():
        return source, {name: name for name in same if name in wanted}
    inner = {name.partition(".")[2]: name for name in same}  # a wrapped module that saves itself
    if len(inner) == len(same) < 2 * len(wanted & inner.keys()):
        return source, inner
    return Source(source.name, source.weights), same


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
