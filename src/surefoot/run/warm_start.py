"""`--init-from`: a new run whose initial weights come from another model."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.config.schema import Settings
from surefoot.errors import InputError, listed
from surefoot.events import Event, notice
from surefoot.remote import urls
from surefoot.run.folder import RunFolder
from surefoot.run.job import is_replay, run_folder
from surefoot.tasks import lora
from surefoot.tasks.base import Spec, Task, refuse_serving_export
from surefoot.tasks.lora import base_copy, base_model
from surefoot.tasks.mixins import ImportsWeights, Replays
from surefoot.tasks.model_folder import FORMAT, METADATA_FILE, SavedModel, read_metadata
from surefoot.tasks.registry import trusted
from surefoot.tasks.stored_state import stored_state
from surefoot.utils.files import read_versioned
from surefoot.utils.run_paths import MODEL
from surefoot.weights.sources import matching, model_folder_of, one_source, task_of

if TYPE_CHECKING:
    from torch import Tensor, nn

_FINDINGS = {
    "resized": "Resized, keeping what they had learned",
    "mismatched": "Reinitialised, because their shapes differ",
    "missing": "Reinitialised, because it does not have them",
    "unused": "Not used",
}


def with_task_from_model(given: Settings, fresh: bool) -> Settings:
    """Return the settings with the task of the `--init-from` model, if the user named no task."""
    if not given.model.init_from or "task" in given.chosen():
        return given
    url = urls.url_in(given.model.init_from)
    source = urls.download_path(url) if url else Path(given.model.init_from)
    stored = task_of(source)
    with suppress(InputError):  # `resolve_job` reports what is wrong with the run folder
        record = None if fresh or not given.out else RunFolder(run_folder(given)).record()
        if record and record["settings"].get("model.init_from"):  # its source may be gone by now
            source, stored = run_folder(given), record["settings"]["task"]
    return given.model_copy(update={"task": trusted(stored, None, source)}) if stored else given


def inherited(given: Settings) -> dict[str, Any]:
    """Return the settings that default to the earlier model's.

    The base of a LoRA run is the earlier model itself, unless that has a base.
    """
    earlier = earlier_model(given)
    name = earlier and earlier.task_config.arguments.get("model")
    if earlier and name and lora.KEY in earlier.spec:
        found = base_model.existing(earlier.base_places())
        name = base_copy.beside(earlier.folder) or (
            name if name in found else next(iter(found), name)
        )
    elif earlier and name and given.model.lora and (earlier.folder / "config.json").is_file():
        name = str(earlier.folder)
    vectors = (
        {"options.vectors": str(earlier.folder)} if earlier and "vectors" in earlier.spec else {}
    )
    return vectors | ({"model.name": name} if name else {})


def build(settings: Settings, spec: Spec) -> tuple[Spec, nn.Module, list[Event]]:
    """Build the model with the earlier weights. Return its spec, the model and a notice."""
    path, task = Path(settings.model.init_from or ""), settings.task_config.create()
    earlier = earlier_model(settings)
    if settings.model.lora:
        _check_start_of_lora(settings, earlier, path)
    weights, old = _earlier_weights(earlier, path, keep_adapters=bool(settings.model.lora))
    same_kind = old and "kind" in old and old["kind"] == spec.get("kind")
    if not earlier and old and old.keys() != spec.keys() and not same_kind:
        old = None  # it may be another task's
    imported = None
    if not old and isinstance(task, ImportsWeights):
        imported = task.import_weights(weights, path, spec)
    if imported:
        spec, weights = imported.spec, imported.weights
    elif old is not None:
        spec = task.extend(old, spec)
    if settings.model.lora and earlier and lora.KEY in earlier.spec:
        from surefoot.tasks.lora import adapters

        spec = spec | {lora.KEY: earlier.spec[lora.KEY]}
        about = read_metadata(earlier.folder)
        names = base_model.places(settings.model.name, about, earlier.folder)
        model = adapters.attach(base_model.build(settings.task_config, spec, names), spec[lora.KEY])
    else:
        model = _build_like(earlier, settings, spec)
    found = _copy_weights(model, weights, None if old is None else task, path)
    loaded, total = len(found["loaded"]), len(stored_state(model))
    sentences = [f"Starting from {path}: loaded {loaded:,} of {total:,} tensors unchanged."]
    sentences += [imported.note] if imported else []
    sentences += [
        f"{words}: {listed(found[key])}." for key, words in _FINDINGS.items() if found[key]
    ]
    before, now = (old or {}).get("labels", []), spec.get("labels", [])
    if before != now[: len(before)]:
        sentences.append(
            "Its labels were different, so what it learned about each may not carry over."
        )
    elif old and now[len(before) :]:
        sentences.append(f"New labels: {listed(now[len(before) :])}.")
    if isinstance(task, Replays) and is_replay(settings) and old and not found["mismatched"]:
        spec, model = task.for_replay(model, old, spec)
    lists: dict[str, Any] = {key: found[key] for key in _FINDINGS}
    return spec, model.train(), [notice("init-from", " ".join(sentences), **lists)]


def earlier_model(settings: Settings) -> SavedModel | None:
    """Return the `--init-from` model folder, if it was trained for this task."""
    if not settings.model.init_from:
        return None
    folder = model_folder_of(Path(settings.model.init_from))
    if not folder or read_versioned(folder / METADATA_FILE, FORMAT).get("task") != settings.task:
        return None
    return SavedModel.find(folder, settings.task)


def _check_start_of_lora(settings: Settings, earlier: SavedModel | None, path: Path) -> None:
    """Refuse weights that are neither adapters of this shape, nor a folder to use as the base."""
    wanted, source = settings.model, shlex.quote(str(path))
    if earlier and (old := earlier.spec.get(lora.KEY)):
        shape = old["rank"], old["alpha"], set(old["targets"])
        if shape != (
            wanted.lora,
            wanted.lora_alpha or shape[1],
            {*(wanted.lora_modules or shape[2])},
        ):
            raise InputError(
                f"{path} has adapters of rank {old['rank']} and alpha {old['alpha']:g} on "
                f"{listed(old['targets'])}. To train them further, set only "
                f"model.lora={old['rank']}. For other adapters, merge these and start from the "
                f"result: surefoot export {shlex.quote(str(earlier.folder))} --out DIR"
            )
    elif not _is_model_folder(earlier, path):
        raise InputError(
            f"LoRA needs a model folder as its base, and {path} is none of this task. Make one "
            f"with `surefoot ckpt convert {source} --out DIR` and give it as --model, in place of "
            "--init-from. Or unset model.lora."
        )
    elif earlier and wanted.name != str(earlier.folder):
        is_pretrained = (earlier.folder / "config.json").is_file()
        raise InputError(
            f"With model.lora, {path} is the base model. Leave out --model {wanted.name}."
            if is_pretrained and earlier.task_config.arguments.get("model")
            else f"{path} is no Hugging Face model, so LoRA cannot start from it. Unset model.lora."
        )


def _is_model_folder(earlier: SavedModel | None, path: Path) -> bool:
    """Return whether `path` stands for the earlier model, and not for a checkpoint of its run."""
    return earlier is not None and earlier.folder in (path, path / MODEL)


def _earlier_weights(
    earlier: SavedModel | None, path: Path, keep_adapters: bool
) -> tuple[Mapping[str, Tensor], Spec | None]:
    """Return the weights at `path`, and their spec if it is known. Adapters are merged or kept."""
    from surefoot.tasks.lora import adapter_files

    adapted = earlier.spec.get(lora.KEY) if earlier else None
    if earlier and _is_model_folder(earlier, path):  # only the task can load it
        refuse_serving_export(path, earlier.spec)
        earlier.refuse_damage()
        if adapted and keep_adapters:
            return adapter_files.read(earlier.folder, adapted), earlier.spec
        return earlier.load().state_dict(), earlier.spec
    source = one_source(path)
    if earlier and adapted and not keep_adapters:
        base = base_model.build(earlier.task_config, earlier.spec, earlier.base_places())
        return adapter_files.merge(base, adapted, source.weights).state_dict(), source.spec
    return source.weights, source.spec


def _build_like(earlier: SavedModel | None, settings: Settings, spec: Spec) -> nn.Module:
    task = settings.task_config.create()
    try:
        return task.build(spec)
    except InputError:  # the pretrained model is gone, but the earlier one has its shape
        if not earlier or earlier.task_config.arguments.get("model") != settings.model.name:
            raise
        return task.load(spec, earlier.folder)


def _copy_weights(
    model: nn.Module, weights: Mapping[str, Tensor], task: Task | None, path: Path
) -> dict[str, list[str]]:
    """Copy matching weights into the model. Return the tensors' names, grouped by outcome."""
    import torch

    own = {name: t for name, t in stored_state(model).items() if isinstance(t, torch.Tensor)}
    found: dict[str, list[str]] = {key: [] for key in ("loaded", *_FINDINGS)}
    unused, filled = dict.fromkeys(weights), set()
    for name, key in matching(list(own), list(weights)).items():
        fresh, earlier = own[name], weights[key]
        same = earlier.shape == fresh.shape
        if earlier.isnan().any():
            raise InputError(f"{key} in {path} has NaN values. Start from an earlier checkpoint.")
        fitted = earlier if same else None
        if task and not same:
            fitted = task.resize(name, earlier.to(fresh.dtype), fresh)
        if fitted is not None:
            fresh.copy_(fitted)
        found["loaded" if same else "mismatched" if fitted is None else "resized"].append(name)
        filled.add(fresh.data_ptr())  # a tied tensor may be stored under only one of its names
        del unused[key]
    if any(".lora_A." in key for key in unused):
        raise InputError(
            f"{path} holds LoRA adapters that this model lacks. Merge them into their base, and "
            "start from that: surefoot export RUN --out DIR"
        )
    if not found["loaded"]:
        raise InputError(
            f"No tensor in {path} fits this model. It has {listed(list(weights))}, and the model "
            f"has {listed(list(own))}. Give the --model that it was trained with."
        )
    missing = [name for name, tensor in own.items() if tensor.data_ptr() not in filled]
    return found | {"missing": missing, "unused": list(unused)}
