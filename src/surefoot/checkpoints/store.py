"""A folder of checkpoints. Write, sync, checksum, publish, and only then prune.

`step-00001200/` holds `<part>.json` for each named part of the state, `<part>.safetensors` if the
part has tensors, and `manifest.json` with the format and every file's size and SHA-256.
"""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from surefoot.errors import InputError
from surefoot.files import publish, sha256, to_json, too_new, writing_tensors

FORMAT = 1
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d{8,})")


class Store:
    """One process writes at a time; the caller holds the lock. Listing needs no torch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, parts: Mapping[str, Any]) -> None:
        from safetensors.torch import save_file

        from surefoot.checkpoints.nests import pack

        for leftover in self.folder.glob(".step-*"):  # from a kill during a save or a prune
            shutil.rmtree(leftover)
        draft = self.folder / f".{self.path(step).name}.tmp"
        draft.mkdir(parents=True)
        for name, state in parts.items():
            packed, tensors = pack(state)
            (draft / f"{name}.json").write_text(to_json(packed))
            if tensors:
                with writing_tensors(draft):
                    save_file(tensors, draft / f"{name}.safetensors")
        files = {file.name: _describe(file) for file in sorted(draft.iterdir())}
        manifest = {"format": FORMAT, "step": step, "files": files}
        (draft / _MANIFEST).write_text(to_json(manifest, indent=2))
        publish(draft, self.path(step))

    def load(self, step: int, part: str) -> Any:
        from safetensors.torch import load_file

        from surefoot.checkpoints.nests import unpack

        file = self.path(step) / f"{part}.safetensors"
        tensors = {name: t.clone() for name, t in load_file(file).items()} if file.exists() else {}
        return unpack(json.loads(file.with_suffix(".json").read_bytes()), tensors)

    def damage(self, step: int) -> str | None:
        """What is wrong with a checkpoint, or None. One from a later format is an error."""
        folder = self.path(step)
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise too_new(folder / _MANIFEST, manifest["format"], FORMAT)
            files = dict(manifest["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return f"{_MANIFEST} is missing or unreadable"
        for name, expected in files.items():
            if not (folder / name).is_file():
                return f"{name} is missing"
            if _describe(folder / name) != expected:
                return f"{name} does not match its checksum"
        return None

    def newest_whole(self) -> tuple[int | None, dict[int, str]]:
        """The step to resume from, and the damage in each newer checkpoint."""
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            if (damage := self.damage(step)) is None:
                return step, damaged
            damaged[step] = damage
        if damaged:
            details = "; ".join(f"{self.path(step).name}: {why}" for step, why in damaged.items())
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged ({details}). "
                "Restore one from a copy, or start over with --fresh."
            )
        return None, damaged

    def set_aside(self, step: int) -> Path:
        """Keep a damaged checkpoint under another name, so that its step can be saved again."""
        taken = len(list(self.folder.glob(f"{self.path(step).name}.damaged*")))
        return self.path(step).rename(f"{self.path(step)}.damaged{f'-{taken}' if taken else ''}")

    def prune(self, keep_last: int, also_keep: Collection[int] = ()) -> None:
        for step in self.steps()[:-keep_last]:
            if step not in also_keep:
                self.remove(step)

    def remove(self, step: int) -> None:
        if self.path(step).exists():  # renamed first, so that it is never seen half deleted
            leftover = self.folder / f".{self.path(step).name}.old"
            if leftover.exists():
                shutil.rmtree(leftover)
            shutil.rmtree(self.path(step).rename(leftover))


def _describe(file: Path) -> dict[str, object]:
    return {"bytes": file.stat().st_size, "sha256": sha256(file)}
