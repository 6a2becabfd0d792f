"""A model folder: the task's files, and `surefoot.json`, which says how to open them."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from surefoot.errors import InputError
from surefoot.files import publish, read_versioned, write_json
from surefoot.tasks.base import Spec
from surefoot.tasks.registry import BUILT_IN, Recipe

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
        """Open a model folder, or the one in a run. Only the caller can name code to import."""
        folder = path if (path / ABOUT).exists() else path / "model"
        if not (folder / ABOUT).exists():
            raise InputError(
                f"{path} holds no model. Name a run folder that has been evaluated at least once, "
                f"or a folder with {ABOUT}."
            )
        about = read_versioned(folder / ABOUT, FORMAT)
        if task is None and about["task"] not in BUILT_IN:
            raise InputError(
                f"{path} needs the code of its task, and opening a model never runs code unasked. "
                f"If you trust it, add --task {about['task']}"
            )
        return cls(folder, Recipe(task or about["task"], about["arguments"]), about["spec"])

    def load(self) -> nn.Module:
        try:
            return self.recipe.create().load(self.spec, self.folder)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.folder} is damaged ({error}). Restore it from a copy."
            ) from error

    def write(self, model: nn.Module) -> None:
        """Create or update the folder. It holds a whole model at every moment.

        Only the weights differ between two models of one run, so it is enough that each file is
        replaced in one step.
        """
        draft = self.folder.with_name(f".{self.folder.name}.tmp")
        if draft.exists():
            shutil.rmtree(draft)
        draft.mkdir()
        self.recipe.create().save(model, draft)
        about = {"task": self.recipe.name, "arguments": self.recipe.arguments, "spec": self.spec}
        write_json(draft / ABOUT, {"format": FORMAT, **about})
        if not self.folder.exists():
            publish(draft, self.folder)
            return
        for file in sorted(draft.iterdir()):
            publish(file, self.folder / file.name)
        draft.rmdir()
