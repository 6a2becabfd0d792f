"""A model folder: the task's files, and `surefoot.json`, which says how to open them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from surefoot.errors import InputError
from surefoot.files import (
    delete,
    exchange,
    is_inside,
    publish,
    read_json,
    read_versioned,
    sha256,
    write_json,
    writing_tensors,
)
from surefoot.tasks.base import Spec
from surefoot.tasks.registry import BUILT_IN, Recipe, trusted

if TYPE_CHECKING:
    from torch import nn

FORMAT = 1
ABOUT = "surefoot.json"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    recipe: Recipe
    spec: Spec

    @classmethod
    def find(cls, path: Path, task: str | None = None) -> SavedModel:
        """Open a model folder, the one in a run, or a pretrained model that a task can use."""
        folder = path if (path / ABOUT).exists() else path / "model"
        if not (folder / ABOUT).exists():
            if pretrained := cls._pretrained(path, task):
                return pretrained
            raise InputError(
                f"{path} holds no model. Name a run folder that has been evaluated at least once, "
                f"or a folder with {ABOUT}. A Hugging Face name needs --task."
            )
        match read_versioned(folder / ABOUT, FORMAT):
            case {"task": str(name), "arguments": dict(arguments), "spec": dict(spec)}:
                return cls(folder, Recipe.stored(trusted(name, task, path), arguments), spec)
        raise InputError(f"{folder / ABOUT} is damaged. Restore it from a copy.")

    @classmethod
    def _pretrained(cls, path: Path, task: str | None) -> SavedModel | None:
        """Only with a `task` is a path that does not exist taken for a Hugging Face name."""
        if not (path / "config.json").is_file() and (path.exists() or not task):
            return None
        name = os.path.abspath(path) if path.exists() else path.as_posix()
        for candidate in [task] if task else BUILT_IN:
            if spec := Recipe(candidate, {}).create().describe_pretrained(name):
                return cls(Path(name), Recipe(candidate, {"model": name}), spec)
        return None

    def with_options(self, options: Mapping[str, Any]) -> SavedModel:
        return replace(self, recipe=Recipe(self.recipe.name, {**self.recipe.arguments, **options}))

    def load(self) -> nn.Module:
        try:
            return self.recipe.create().load(self.spec, self.folder)
        except (OSError, SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.folder} is damaged, or does not fit its task ({error!r:.300}). "
                "Restore it from a copy."
            ) from error

    def best(self) -> dict[str, Any] | None:
        """The step and scores of the weights in the folder, if it has whole ones."""
        if any(damage_in(self.folder)):
            return None
        return read_versioned(self.folder / ABOUT, FORMAT).get("best")

    def refuse_damage(self) -> None:
        if fault := next(damage_in(self.folder), None):
            raise InputError(f"{self.folder} is damaged: {fault}. Restore it from a copy.")

    def write(self, model: nn.Module, best: dict[str, Any] | None) -> None:
        """Create or update the folder. It holds a whole model at every moment.

        Where it cannot be replaced in one step, each file is: only the weights differ between two
        models of one run. The file that says which step they are from then goes last.
        """
        self.discard_draft()
        self._draft.mkdir(parents=True)
        try:
            self._write(model, best, self._draft)
        finally:
            self.discard_draft()

    def discard_draft(self) -> None:
        delete(self._draft)

    @property
    def _draft(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.tmp")

    def _write(self, model: nn.Module, best: dict[str, Any] | None, draft: Path) -> None:
        with writing_tensors(draft):
            self.recipe.create().save(model, draft)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        about = {"task": self.recipe.name, "arguments": self.recipe.arguments, "best": best}
        write_about(draft, {**about, "spec": self.spec})
        if not self.folder.exists():
            publish(draft, self.folder)
            return
        ours = all((draft / path.name).exists() for path in self.folder.iterdir())
        if ours and not self.folder.is_symlink() and exchange(draft, self.folder):
            return
        for file in [*files, draft / ABOUT]:
            final = self.folder / file.relative_to(draft)
            final.parent.mkdir(parents=True, exist_ok=True)
            publish(file, final)


def write_about(folder: Path, about: dict[str, Any]) -> None:
    """Write `surefoot.json`, with the checksum of every other file in the folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / ABOUT)
    checksums = {file.relative_to(folder).as_posix(): sha256(file) for file in files}
    write_json(folder / ABOUT, {"format": FORMAT, **about, "files": checksums})


def damage_in(folder: Path, read_all: bool = True) -> Iterator[str]:
    """What is wrong with a model folder. Without `read_all`, only which files are missing."""
    try:
        about = read_json(folder / ABOUT)
        checksums, best = dict(about["files"]), about["best"]
        if best is not None and not isinstance(best["step"], int):
            raise TypeError
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        yield f"{ABOUT} is missing or unreadable"
        return
    for name, checksum in checksums.items():
        if not is_inside(name):
            yield f"{ABOUT} names {name!r:.100}, which is outside the folder"
        elif not os.path.isfile(folder / name):
            yield f"{name} is missing"
        elif read_all and sha256(folder / name) != checksum:
            yield f"{name} does not match its checksum"
