"""Surefoot's own folders as an inventory: a run, a folder of checkpoints, or one checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.checkpoints import manifests
from surefoot.checkpoints.inventory import Checkpoint, File, Folder, Role
from surefoot.checkpoints.retention import ranked
from surefoot.checkpoints.store import DAMAGED, LEFTOVER, Saved, Store
from surefoot.errors import InputError
from surefoot.files import LOCK, locked
from surefoot.tasks.saved import ABOUT, damage_in
from surefoot.training.folder import RECORD

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "model"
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
_OF_A_RUN = {
    RECORD: ("fixed settings and the data's checksums", True),
    "config.yaml": ("settings", True),
    "events.jsonl": ("log of events", False),
    "quarantine.jsonl": ("rows left out", False),
    "summary.json": ("outcome", False),
    LOCK: ("keeps a second run out", False),
}


def survey(path: Path) -> Own | None:
    if (path / RECORD).is_file() and (path / "config.yaml").is_file():
        return Own(path, Store(path / "checkpoints"))
    if (store := Store(path)).saved() or store.matching(DAMAGED) or store.matching(LEFTOVER):
        return Own(path, store)
    parent = Store(path.absolute().parent)
    alone = [saved for saved in parent.saved() if saved.path.name == path.absolute().name]
    return Own(parent.folder, parent, alone[0]) if alone else None


class Own(Folder):
    kind = "surefoot"

    def __init__(self, root: Path, store: Store, only: Saved | None = None) -> None:
        super().__init__(root)
        self._store, self._only, self._is_run = store, only, root != store.folder

    @property
    def run(self) -> Path | None:
        """The run that the checkpoints belong to, if they belong to one."""
        above = self._store.folder.absolute().parent
        return above if (above / RECORD).is_file() else None

    @property
    def model_folder(self) -> Path | None:
        return self.run / MODEL if self.run and (self.run / MODEL / ABOUT).is_file() else None

    def checkpoints(self) -> list[Checkpoint]:
        saved = [self._only] if self._only else self._store.saved()
        problems = {one: next(one.faults(read_all=False), None) for one in saved}
        complete = [one for one in saved if not problems[one]]
        latest, by_score = [one for one in complete if one.resumable][-1:], ranked(complete)
        model = self._best_model()
        found = []
        for one in saved:
            roles: list[Role] = ["latest"] if one in latest else []
            # A run's best model is `model/`, unless a kill came before that was written.
            if by_score[:1] == [one] and not (model and (model.step or 0) >= one.step):
                roles.append("best")
            rank = by_score.index(one) + 1 if one in by_score else None
            files = self._files(one)
            held = "it is damaged, and only its owner deletes it" if problems[one] else None
            if len(files) != len(list(one.path.iterdir())) and not held:
                held = "it holds a file that is not Surefoot's"
            name = one.path.name
            found.append(Checkpoint(name, one.step, files, roles, problems[one], held, rank))
        if not self._only:
            found += self._unfinished()
        return sorted([*found, *([model] if model else [])], key=lambda one: one.step or 0)

    def other_files(self) -> list[File]:
        known = _OF_A_RUN if self._is_run else {LOCK: _OF_A_RUN[LOCK]}
        files = [File(Path(name), *about) for name, about in known.items()]
        if self._is_run:
            files += [File(path, "a batch kept for replay") for path in self._below("failures")]
            files += [File(path, "an earlier run, set aside") for path in self._below("old")]
        return [file for file in files if (self.root / file.path).exists()]

    def damage(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.name == MODEL:
            return [f"{MODEL}/{fault}" for fault in damage_in(self.root / MODEL)]
        saved = self.saved(checkpoint)
        return [f"{saved.path.relative_to(self.root)}/{fault}" for fault in saved.faults()]

    def weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        from surefoot.checkpoints.tensor_files import LazyTensors

        if checkpoint.name == MODEL:
            return LazyTensors(self.root / MODEL / "model.safetensors")
        saved = self.saved(checkpoint)
        parts = saved.manifest.weights if saved.manifest else []
        if MODEL not in parts and len(parts) != 1:
            raise InputError(
                f"{saved.path} has {len(parts)} models, and none is called `model`. Name the "
                ".safetensors file of the one that you mean."
            )
        return saved.tensors(MODEL if MODEL in parts else parts[0])

    def saved(self, checkpoint: Checkpoint) -> Saved:
        return Saved(checkpoint.step or 0, self._store.folder / checkpoint.name)

    def exclusive(self) -> AbstractContextManager[None]:
        return locked(self.run or self.root, "leave the pruning to it")

    def remove(self, checkpoint: Checkpoint) -> None:
        self._store.remove(self.saved(checkpoint))

    def _files(self, saved: Saved) -> list[File]:
        serving = saved.manifest.serving if saved.manifest and not self._is_run else []
        place = saved.path.relative_to(self.root)
        files = [File(place / manifests.NAME, "checksums", saved.resumable)]
        for name in saved.expected:
            purpose = _PARTS.get(part := manifests.part_of(name), f"state of `{part}`")
            files.append(File(place / name, purpose, saved.resumable, name in serving))
        return [file for file in files if (self.root / file.path).exists()]

    def _unfinished(self) -> list[Checkpoint]:
        """What a run has set aside, or is writing or deleting. The next save clears the latter."""
        found = []
        kinds = (
            (DAMAGED, "it failed its check when a run resumed", "only its owner deletes it"),
            (LEFTOVER, "it is being written or deleted, or was at a kill", "a run clears it away"),
        )
        for pattern, problem, held in kinds:
            for path in self._store.matching(pattern):
                files = [File(p, "part of it") for p in self._below(path.relative_to(self.root))]
                step = int(path.name.partition("step-")[2].partition(".")[0])
                found.append(Checkpoint(path.name, step, files, (), problem, held))
        return found

    def _best_model(self) -> Checkpoint | None:
        if not self._is_run or not (self.root / MODEL).is_dir():
            return None
        files = [File(path, "the best model", serves=True) for path in self._below(MODEL)]
        if problem := next(damage_in(self.root / MODEL, read_all=False), None):
            return Checkpoint(MODEL, None, files, (), problem, "it is the run's best model")
        best = json.loads((self.root / MODEL / ABOUT).read_bytes())["best"]
        return Checkpoint(MODEL, best and best["step"], files, ["best"])

    def _below(self, folder: Path | str) -> list[Path]:
        found = (path for path in (self.root / folder).rglob("*") if not path.is_dir())
        return sorted(path.relative_to(self.root) for path in found)
