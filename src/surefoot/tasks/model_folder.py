"""A model folder: the task's files, and `surefoot.json`, which says how to open them."""

from __future__ import annotations

import itertools
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from surefoot.errors import InputError
from surefoot.tasks import lora, model_card, private_paths
from surefoot.tasks.base import Spec
from surefoot.tasks.lora import base_copy, base_model
from surefoot.tasks.mixins import Calibrates, ImportsWeights
from surefoot.tasks.registry import BUILT_IN, TaskConfig, trusted
from surefoot.utils.files import (
    atomic_write,
    delete,
    is_inside,
    max_expanded_size,
    publish,
    read_json,
    read_versioned,
    sha256,
    swap_folders,
    write_json,
    writing_tensors,
)
from surefoot.utils.run_paths import MODEL

if TYPE_CHECKING:
    from torch import nn

FORMAT = 1
METADATA_FILE = "surefoot.json"
CARD = "README.md"
"""The model card. Users edit it, so it is no part of the checksums."""
EDITED_CARDS = "README.edited-*.md"
_CHECK_ATTEMPTS = 3


@dataclass(frozen=True)
class SavedModel:
    """A model folder, with the task and the spec that open it."""

    folder: Path
    task_config: TaskConfig
    spec: Spec
    columns: Mapping[str, str] = field(default_factory=dict)
    """The names in the run's `data.columns`, which `eval` and `predict` use by default."""
    training: dict[str, Any] | None = None
    """The data and settings of the run, for the model card."""

    @classmethod
    def find(cls, path: Path, task: str | None = None) -> SavedModel:
        """Open a model folder, the one in a run, or a pretrained model that a task can use."""
        folder = path if (path / METADATA_FILE).exists() else path / MODEL
        if not (folder / METADATA_FILE).exists():
            if pretrained := cls._pretrained(path, task):
                return pretrained
            raise InputError(
                f"{path} holds no model. Name a run folder that has been evaluated at least once, "
                f"or a folder with {METADATA_FILE}. A Hugging Face name needs --task."
            )
        about = read_metadata(folder)
        task_config = TaskConfig.stored(trusted(about["task"], task, path), about["arguments"])
        columns, training = about.get("columns", {}), about.get("training")
        return cls(folder, task_config, about["spec"], columns, training)

    @classmethod
    def _pretrained(cls, path: Path, task: str | None) -> SavedModel | None:
        """Open a Hugging Face model. A path that does not exist is a hub name only with `task`."""
        if not (path / "config.json").is_file() and (path.exists() or not task):
            return None
        name = os.path.abspath(path) if path.exists() else path.as_posix()
        for candidate in [task] if task else BUILT_IN:
            instance = TaskConfig(candidate, {}).create()
            if isinstance(instance, ImportsWeights) and (
                spec := instance.describe_pretrained(name)
            ):
                return cls(Path(name), TaskConfig(candidate, {"model": name}), spec)
        return None

    def with_options(self, options: Mapping[str, Any]) -> SavedModel:
        """Return a copy with options for new data, whose folder and script may not be the run's."""
        arguments = dict(self.task_config.arguments)
        if self.task_config.name == "speech" and "audio_root" in arguments:
            arguments["stored_audio_root"] = arguments.pop("audio_root")
        if self.task_config.name == "seq2seq" and options.get("sampling"):
            raise InputError(
                "options.sampling is scheduled sampling, for training. To sample outputs, set "
                "options.sampling_topk or options.sampling_temperature."
            )
        if self.task_config.name == "seq2seq" and arguments.get("bleu_tokenizer") == "13a":
            del arguments["bleu_tokenizer"]  # "auto" picks it too, for text with spaces
        return replace(
            self, task_config=TaskConfig(self.task_config.name, {**arguments, **options})
        )

    def load(self) -> nn.Module:
        """Verify the folder's checksums, and load the model. LoRA's adapters are merged."""
        is_native = (self.folder / METADATA_FILE).exists()
        if is_native and "onnx" not in self.spec:  # `Graph` verifies an export's files
            self.refuse_damage()
        # A task of the user's may store only a part of its model.
        limited = is_native and self.task_config.name in BUILT_IN
        try:
            if lora.KEY in self.spec:
                return self._merged()
            with _limit_model_size(self.folder) if limited else nullcontext():
                return self.task_config.create().load(self.spec, self.folder)
        except (OSError, SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.folder} is damaged, or does not fit its task ({error!r:.300}). "
                "Restore it from a copy."
            ) from error

    def base_places(self) -> list[str]:
        """Return where the base of a LoRA model may be."""
        given = self.task_config.arguments.get("model")
        return base_model.places(given, read_metadata(self.folder), self.folder)

    def _merged(self) -> nn.Module:
        from surefoot.tasks.lora import adapter_files

        model = base_model.build(self.task_config, self.spec, self.base_places())
        adapted = self.spec[lora.KEY]
        return adapter_files.merge(model, adapted, adapter_files.read(self.folder, adapted))

    def best(self) -> dict[str, Any] | None:
        """Return the step and scores of the folder's weights, or None if they are not intact."""
        if any(find_damage(self.folder)):
            return None
        return read_metadata(self.folder).get("best")

    def refuse_damage(self) -> None:
        """Raise `InputError` unless every file matches its checksum."""
        for _ in range(_CHECK_ATTEMPTS):  # a run that is training may replace the folder meanwhile
            if not (fault := next(find_damage(self.folder), None)):
                return
        raise InputError(f"{self.folder} is damaged: {fault}. Restore it from a copy.")

    def write(
        self, model: nn.Module, best: dict[str, Any] | None, derived: str | None = None
    ) -> None:
        """Create or update the folder, which holds a complete model at every moment.

        If the folder cannot be swapped atomically, its files are replaced one by one. That is safe
        since two models of a run differ only in their weights. `surefoot.json` is replaced last.
        `derived` says, for the model card, what was done to the weights after training.
        """
        self.discard_draft()
        self._draft.mkdir(parents=True)
        try:
            self._write(model, {"best": best, "derived": [derived] if derived else []})
        finally:
            self.discard_draft()

    def record_final_scores(self, dev: dict[str, Any]) -> None:
        """Record the weights' scores on the full dev set, and the options that gave them.

        A resume may have changed an option, such as the beam size, since the weights were saved.
        """
        with suppress(OSError, InputError):  # the folder is complete without them
            about = read_metadata(self.folder)
            about |= {"arguments": self.task_config.arguments, "dev": dev}
            _write_with_card(self.folder, about)

    def discard_draft(self) -> None:
        """Delete the temporary folder that an interrupted `write` may have left."""
        delete(self._draft)

    @property
    def _draft(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.tmp")

    def _save(self, model: nn.Module) -> dict[str, Any]:
        """Write the model's files into the draft. Return what the metadata must say about them."""
        task, adapted = self.task_config, self.spec.get(lora.KEY)
        if not adapted or task.name in BUILT_IN:  # a task of the user's would save the base too
            task.create().save(model, self._draft)
        if not adapted:
            return {}
        from surefoot.tasks.lora import adapter_files

        network = base_model.network_of(model, adapted)
        name = base_copy.beside(self.folder) or base_model.name_of(network)
        adapter_files.save(model, adapted, self._draft, name)
        return base_model.location(name, self.folder)

    def _write(self, model: nn.Module, about: dict[str, Any]) -> None:
        draft, task = self._draft, self.task_config
        with writing_tensors(draft):
            about = about | self._save(model)
        about = {"task": task.name, "arguments": task.arguments, **about}
        about |= {"columns": self.columns} if self.columns else {}
        spec = self.spec
        if about["best"] and isinstance(instance := task.create(), Calibrates):
            spec = instance.calibrated(spec, about["best"])
        write_metadata(draft, about | {"spec": spec, "training": self.training})
        _keep_edited_cards(self.folder, draft)
        files = sorted(p for p in draft.rglob("*") if p.is_file() and p != draft / METADATA_FILE)
        if not self.folder.exists():
            publish(draft, self.folder)
            return
        no_other_files = all((draft / path.name).exists() for path in self.folder.iterdir())
        if no_other_files and not self.folder.is_symlink() and swap_folders(draft, self.folder):
            return
        for file in [*files, draft / METADATA_FILE]:
            final = self.folder / file.relative_to(draft)
            final.parent.mkdir(parents=True, exist_ok=True)
            publish(file, final)


@contextmanager
def _limit_model_size(folder: Path) -> Iterator[None]:
    """Refuse to build a model that is far larger than the folder's files.

    A model is built from the sizes that its folder declares, before any weight is read.
    """
    from torch.nn.modules.module import register_module_parameter_registration_hook

    limit = max_expanded_size(
        sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    )
    allocated, thread = 0, threading.get_ident()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal allocated
        if threading.get_ident() == thread:  # the hook is for the whole process
            allocated += max(parameter.nbytes, 4096)  # its module takes memory too
            if allocated > limit:
                raise InputError(
                    f"{folder} describes a model that is over the limit of {limit:,} bytes for "
                    "the size of its files. Restore it from a copy."
                )

    with register_module_parameter_registration_hook(count):
        yield


def read_metadata(folder: Path) -> dict[str, Any]:
    """Read and validate a model folder's `surefoot.json`."""
    match about := read_versioned(folder / METADATA_FILE, FORMAT):
        case {"task": str(), "arguments": dict(), "spec": dict()}:
            columns = about.get("columns", {})
            if isinstance(columns, dict) and all(isinstance(c, str) for c in columns.values()):
                return private_paths.restored(about, folder)
    raise InputError(f"{folder / METADATA_FILE} is damaged. Restore it from a copy.")


def write_metadata(folder: Path, about: dict[str, Any]) -> None:
    """Write the model card and `surefoot.json`, with the checksum of every other file."""
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != CARD)
    files = sorted(path for path in found if path != folder / METADATA_FILE)
    checksums = {file.relative_to(folder).as_posix(): sha256(file) for file in files}
    _write_with_card(folder, {"format": FORMAT, **about, "files": checksums})


def peak_of(best: dict[str, Any]) -> dict[str, Any]:
    """Return the run's highest-scoring evaluation, from its best model's record.

    In a record without one, the best model has the highest score.
    """
    return best.get("peak") or {"step": best["step"], "score": best["score"], "deviations": []}


def derived_from(about: dict[str, Any], how: str) -> dict[str, Any]:
    """Return the metadata for weights made from this model's. Its scores are not theirs."""
    return about | {"best": None, "dev": None, "derived": [*about.get("derived", ()), how]}


def _write_with_card(folder: Path, about: dict[str, Any]) -> None:
    """Write the card, unless the user or their task wrote it, and then `surefoot.json`."""
    about, checksum = private_paths.hidden(about), None
    if not _has_edited_card(folder):
        try:
            card = model_card.render(about)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The model's {METADATA_FILE} is damaged ({error!r:.100}). Restore it from a copy."
            ) from error
        with atomic_write(folder / CARD) as file:
            file.write(card)
        checksum = sha256(folder / CARD)
    write_json(folder / METADATA_FILE, about | {"card": checksum})


def _has_edited_card(folder: Path) -> bool:
    """Return whether the folder has a README.md that is not as Surefoot wrote it."""
    if not (folder / CARD).is_file():
        return False
    with suppress(InputError):
        return read_metadata(folder).get("card") != sha256(folder / CARD)
    return True


def _keep_edited_cards(folder: Path, draft: Path) -> None:
    """Copy the user's edits into a folder's successor, under names that are not the card's."""
    for earlier in folder.glob(EDITED_CARDS):
        shutil.copyfile(earlier, draft / earlier.name)
    known = {sha256(path) for path in (draft / CARD, *draft.glob(EDITED_CARDS))}
    if _has_edited_card(folder) and sha256(folder / CARD) not in known:
        names = (draft / EDITED_CARDS.replace("*", str(n)) for n in itertools.count(1))
        shutil.copyfile(folder / CARD, next(name for name in names if not name.exists()))


def find_damage(folder: Path, read_all: bool = True, weights: bool = True) -> Iterator[str]:
    """Yield each problem of a model folder. Without `read_all`, only look for missing files.

    Without `weights`, skip the weight files.
    """
    try:
        about = read_json(folder / METADATA_FILE)
        checksums, best = dict(about["files"]), about["best"]
        step = 0 if best is None else best["step"]
        if not isinstance(step, int) or not isinstance(about["spec"], dict):
            raise TypeError
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        yield f"{METADATA_FILE} is missing or unreadable"
        return
    for name, checksum in checksums.items():
        if name == CARD or (not weights and name.endswith(".safetensors")):
            continue
        if not is_inside(name):
            yield f"{METADATA_FILE} names {name!r:.100}, which is outside the folder"
        elif not os.path.isfile(folder / name):
            yield f"{name} is missing"
        elif read_all and sha256(folder / name) != checksum:
            yield f"{name} does not match its checksum"
