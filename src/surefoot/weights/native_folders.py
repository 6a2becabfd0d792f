"""Listing Surefoot's own folders for the `ckpt` commands: runs, checkpoints and models."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot import foreign
from surefoot.checkpoints.format import manifest
from surefoot.checkpoints.format.lazy_weights import LazyWeights
from surefoot.checkpoints.retention import ranked
from surefoot.checkpoints.store import DAMAGED, LEFTOVER, Store, StoredCheckpoint
from surefoot.checkpoints.tools.inventory import Checkpoint, File, Folder, Tag, walk
from surefoot.errors import InputError
from surefoot.tasks.base import refuse_serving_export
from surefoot.tasks.lora import ADAPTER_CONFIG, base_copy, weights_file
from surefoot.tasks.model_folder import FORMAT, METADATA_FILE, find_damage, peak_of
from surefoot.utils import run_paths
from surefoot.utils.files import LOCK, locked, read_json, read_versioned
from surefoot.utils.run_paths import MODEL, RECORD

if TYPE_CHECKING:
    from torch import Tensor

_PARTS = {
    "model": "weights",
    "average": "running average of the weights",
    "spec": "what the model is built from",
    "optimizer": "optimizer state",
    "scheduler": "learning-rate schedule",
    "guard": "loss scale and quarantine",
    "state": "schedule, data position and patience",
    "global-generators": "random generators",
}
_RUN_FILES = {
    RECORD: ("fixed settings and the data's checksums", True),
    run_paths.CONFIG: ("settings", True),
    run_paths.EVENTS: ("log of events", False),
    run_paths.QUARANTINE: ("rows left out", False),
    run_paths.SUMMARY: ("outcome", False),
    run_paths.REPORT: ("report", False),
    LOCK: ("keeps a second run out", False),
}
_RUN_FOLDERS = {
    run_paths.FAILURES: "a batch kept for replay",
    run_paths.TENSORBOARD: "for TensorBoard",
    run_paths.SET_ASIDE: "an earlier run, set aside",
}


def detect_native(path: Path) -> NativeFolder | ModelFolder | None:
    """Detect which kind of Surefoot folder `path` is, or return None."""
    # A drop-in trainer keeps the guard's state under the same name as a model's description.
    if (path / METADATA_FILE).is_file() and not (path / "trainer_state.json").exists():
        return ModelFolder(path)
    if (path / RECORD).is_file() and (path / run_paths.CONFIG).is_file():
        return NativeFolder(path, Store(path / run_paths.CHECKPOINTS))
    shards = chain(path.glob("*.distcp"), path.glob("step-*/**/*.distcp"))
    if any(shards) and not any(path.glob(f"step-*/{manifest.NAME}")):
        return None  # another tool's folders, named as Surefoot's are
    if (store := Store(path)).saved() or store.matching(DAMAGED) or store.matching(LEFTOVER):
        return NativeFolder(path, store)
    parent = Store(path.absolute().parent)
    alone = [saved for saved in parent.saved() if saved.path.name == path.absolute().name]
    return NativeFolder(parent.folder, parent, alone[0]) if alone else None


class NativeFolder(Folder):
    """A run, a folder of checkpoints, or `only` one checkpoint."""

    kind = "surefoot"

    def __init__(self, root: Path, store: Store, only: StoredCheckpoint | None = None) -> None:
        super().__init__(root)
        self._store, self._only, self._is_run = store, only, root != store.folder
        self.entry = Path(only.path.name if only else "")

    @property
    def run(self) -> Path | None:
        """The run that the checkpoints belong to, if they belong to one."""
        above = self._store.folder.absolute().parent
        return above if (above / RECORD).is_file() else None

    @property
    def model_folder(self) -> Path | None:
        return (
            self.run / MODEL if self.run and (self.run / MODEL / METADATA_FILE).is_file() else None
        )

    def checkpoints(self) -> list[Checkpoint]:
        return run_paths.retry_if_deleted(self._checkpoints)

    def _checkpoints(self) -> list[Checkpoint]:
        saved = [self._only] if self._only else self._store.saved()
        problems = {one: next(one.faults(read_all=False), None) for one in saved}
        complete = [one for one in saved if not problems[one]]
        latest = [one for one in complete if one.resumable][-1:]
        model = _model(self.root, MODEL) if self._is_run and (self.root / MODEL).is_dir() else None
        ranks = self._ranks(complete, model)
        found = []
        for one in saved:
            tags: list[Tag] = ["latest"] if one in latest else []
            name = one.path.name
            # A run's best model is `model/`, unless a kill came before that was written.
            if (rank := ranks.get(name)) == 1 and not (model and model.step == one.step):
                tags.append("best")
            files = self._files(one)
            held = "it is damaged, and only its owner deletes it" if problems[one] else None
            if len(files) != len(list(one.path.iterdir())) and not held:
                held = "it holds a file that is not Surefoot's"
            found.append(Checkpoint(name, one.step, files, tags, problems[one], held, rank))
        if not self._only:
            found += self._unfinished()
        if model:
            found.append(replace(model, rank=ranks.get(MODEL)))
        return sorted(found, key=lambda one: one.step or 0)

    def _ranks(self, complete: list[StoredCheckpoint], model: Checkpoint | None) -> dict[str, int]:
        """Rank the checkpoints by score, from 1. `model/` counts if its checkpoint is gone.

        The best model ranks with the run's peak score, from which it is not known to differ.
        """
        scored = {one.path.name: one.manifest for one in ranked(complete) if one.manifest}
        like = next(iter(scored.values()), None)
        if like and model and model.step is not None:
            best = read_json(self.root / MODEL / METADATA_FILE)["best"]
            same = {(one.step, one.score): name for name, one in scored.items()}
            name = same.get((best["step"], best["score"]), MODEL)
            scored[name] = replace(like, step=best["step"], score=peak_of(best)["score"])
        names = sorted(scored, key=lambda name: scored[name].sort_key or (), reverse=True)
        return {name: rank for rank, name in enumerate(names, 1)}

    def other_files(self) -> list[File]:
        known = _RUN_FILES if self._is_run else {LOCK: _RUN_FILES[LOCK]}
        files = [File(Path(name), *about) for name, about in known.items()]
        if self._is_run:
            for name, purpose in _RUN_FOLDERS.items():
                files += [File(path, purpose) for path in _files_below(self.root, name)]
            base = _files_below(self.root, run_paths.LORA_BASE)
            files += [File(path, "LoRA's base model", True, True) for path in base]
        return [] if self._only else [f for f in files if (self.root / f.path).exists()]

    def needs_elsewhere(self) -> list[str]:
        model = self.model_folder
        return [] if not model or (self._is_run and base_copy.beside(model)) else _base_note(model)

    def contents(self) -> list[Path]:
        return _files_below(self.root, self.entry)

    def damage(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.name == MODEL:
            return [f"{MODEL}/{fault}" for fault in find_damage(self.root / MODEL)]
        if LEFTOVER.fullmatch(checkpoint.name):
            return []
        saved = self.saved(checkpoint)
        return [f"{saved.path.relative_to(self.root)}/{fault}" for fault in saved.faults()]

    def weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        if checkpoint.name == MODEL:
            return foreign.read_weights(weights_file(self.root / MODEL))
        saved = self.saved(checkpoint)
        parts = saved.manifest.weights if saved.manifest else []
        if MODEL not in parts and len(parts) != 1:
            raise InputError(
                f"{saved.path} has {len(parts)} models, and none is called `model`. Name the "
                ".safetensors file of the one that you mean."
            )
        weights = saved.tensors(MODEL if MODEL in parts else parts[0])
        if "average" in parts and "spec" in parts:  # in a run, that is what was scored
            return LazyWeights({**weights.readers, **saved.tensors("average").readers})
        return weights

    def saved(self, checkpoint: Checkpoint) -> StoredCheckpoint:
        return StoredCheckpoint(checkpoint.step or 0, self._store.folder / checkpoint.name)

    def exclusive(self) -> AbstractContextManager[None]:
        return locked(self.run or self.root, "leave the pruning to it")

    def remove(self, checkpoint: Checkpoint) -> None:
        self._store.remove(self.saved(checkpoint))

    def _files(self, saved: StoredCheckpoint) -> list[File]:
        serving = saved.manifest.weight_files if saved.manifest and not self._is_run else []
        relative = saved.path.relative_to(self.root)
        files = [File(relative / manifest.NAME, "checksums", saved.resumable)]
        for name in saved.expected:
            purpose = _PARTS.get(part := manifest.part_of(name), f"state of `{part}`")
            files.append(File(relative / name, purpose, saved.resumable, name in serving))
        return [file for file in files if (self.root / file.path).exists()]

    def _unfinished(self) -> list[Checkpoint]:
        """List checkpoints set aside as corrupt, and those being written or deleted."""
        found = []
        kinds = (
            (DAMAGED, "it failed its check when a run resumed", "only its owner deletes it"),
            (LEFTOVER, "it is being written or deleted, or was at a kill", "a run clears it away"),
        )
        for pattern, problem, held in kinds:
            for path in self._store.matching(pattern):
                files = [
                    File(p, "part of it")
                    for p in _files_below(self.root, path.relative_to(self.root))
                ]
                step = int(path.name.partition("step-")[2].partition(".")[0])
                found.append(Checkpoint(path.name, step, files, (), problem, held))
        return found


class ModelFolder(Folder):
    """A model folder outside a run."""

    kind = "surefoot"

    @property
    def model_folder(self) -> Path:
        return self.root

    def checkpoints(self) -> list[Checkpoint]:
        return [_model(self.root, ".")]

    def needs_elsewhere(self) -> list[str]:
        return _base_note(self.root)

    def damage(self, checkpoint: Checkpoint) -> list[str]:
        return list(find_damage(self.root))

    def weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        refuse_serving_export(
            self.root, read_versioned(self.root / METADATA_FILE, FORMAT).get("spec", {})
        )
        return foreign.read_weights(weights_file(self.root))


def _base_note(model: Path) -> list[str]:
    """Return a note that names the base, if this is a LoRA model."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        base = read_json(model / ADAPTER_CONFIG)["base_model_name_or_path"]
        return [f"This is a LoRA adapter. It also needs its base model, {base}: keep that too."]
    return []


def _model(root: Path, name: str) -> Checkpoint:
    """Describe a model folder as a checkpoint."""
    files = [
        File(path, "the best model", needed_to_serve=True) for path in _files_below(root, name)
    ]
    if problem := next(find_damage(root / name, read_all=False), None):
        return Checkpoint(name, None, files, (), problem, "it is the best model", is_regular=False)
    best = json.loads((root / name / METADATA_FILE).read_bytes())["best"]
    return Checkpoint(name, best and best["step"], files, ["best"], is_regular=False)


def _files_below(root: Path, folder: Path | str) -> list[Path]:
    return (
        [path.relative_to(root) for path in walk(root / folder)] if (root / folder).is_dir() else []
    )
