"""The output folder of the transformers Trainer: `checkpoint-N/`, and the final model on top."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.checkpoints.inventory import Checkpoint, File, walk
from surefoot.checkpoints.lazy import Weights
from surefoot.errors import InputError
from surefoot.foreign import formats
from surefoot.foreign.reader import Damaged, Reader, parts_of, with_roles

_NAME = re.compile(r"(tmp-)?checkpoint-(\d+)")
_STATE, _TOP = "trainer_state.json", "."
_MODELS = "model.safetensors pytorch_model.bin adapter_model.safetensors adapter_model.bin".split()
_WEIGHTS, _OPTIMIZER, _SCHEDULE = "weights", "optimizer state", "learning-rate schedule"
_RANDOM, _SETTINGS = "random generators", "the model's settings"
# Pattern, purpose, resumes, serves. The Trainer writes its state last, so that is deleted first.
_KNOWN = (
    (r"trainer_state\.json", "step, scores and log", True, False),
    (r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)", _WEIGHTS, True, True),
    (r"([^/]+/)?adapter_model\.(safetensors|bin)", _WEIGHTS, True, True),
    (r"(pytorch_)?model\.(safetensors|bin)\.index\.json", "which shard has what", True, True),
    (r"pytorch_model_fsdp(\.bin|_\d+/.+)|global_step\d+/.+model_states\.pt", _WEIGHTS, True, False),
    (r"(rank\d+-of-\d+-)?optimizer\.(pt|bin)|optimizer_\d+/.+", _OPTIMIZER, True, False),
    (r"global_step\d+/.+optim_states\.pt", _OPTIMIZER, True, False),
    (r"latest|zero_to_fp32\.py", "DeepSpeed's bookkeeping", True, False),
    (r"scheduler\.pt", _SCHEDULE, True, False),
    (r"scaler\.pt", "loss scale", True, False),
    (r"rng_state(_\d+)?\.pth", _RANDOM, True, False),
    (r"config\.json|([^/]+/)?adapter_config\.json", _SETTINGS, True, True),
    (
        r"(generation|tokenizer|(video_)?preprocessor|processor)_config\.json|merges\.txt"
        r"|(tokenizer|special_tokens_map|added_tokens|normalizer)\.json|vocab\.(json|txt)"
        r"|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model|(source|target)\.spm"
        r"|chat_template\.(jinja|json)",
        "how text goes in and comes out",
        False,
        True,
    ),
    (r"training_args\.bin", "the arguments of the run", False, False),
)
_CARD = (r"README\.md", "the model card that PEFT writes", False, False)


class TrainerFolder(Reader):
    kind = "transformers"

    def recognised(self) -> bool:
        return any(self._files(name) for name in self._names()) or self._has_model_on_top()

    def checkpoints(self) -> list[Checkpoint]:
        # A folder with only its owner's files in it is what a prune leaves of a checkpoint.
        names = [n for n in self._names() if self._files(n) or not any((self.root / n).iterdir())]
        found = [self._checkpoint(name) for name in names]
        # People delete the optimizer of old checkpoints. Only in the newest is its absence a loss.
        trained = max((n for n, one in enumerate(found) if one.resumable), default=-1)
        for n, one in enumerate(found):
            if n >= trained and not one.problem:
                found[n] = replace(one, problem=_lost(one, found[n - 1] if n else None))
        if self._has_model_on_top():
            top = self._checkpoint(_TOP)
            found.insert(0, replace(top, held="it is the final model", in_series=False))
        return with_roles(found, self._ranked(found))

    def other_files(self) -> list[File]:
        state = [] if self._has_model_on_top() else [_STATE]
        return self.logs("runs/*/events.out.tfevents.*", "*_results.json", *state)

    def check(self, file: Path) -> None:
        formats.check(file)

    def without_checksum(self, checkpoint: Checkpoint) -> list[Path]:
        return [f.path for f in checkpoint.files if not formats.has_checksums(self.root / f.path)]

    def weights(self, checkpoint: Checkpoint) -> Weights:
        if not (files := _model_files(self.root / checkpoint.name)):
            raise InputError(
                f"{self.root / checkpoint.name} has no whole model, such as {_MODELS[0]}. If "
                "DeepSpeed or FSDP split it by rank, merge it with their own script first."
            )
        return Weights({k: v for file in files for k, v in formats.weights(file).readers.items()})

    def relocated(self, kept: Sequence[Checkpoint]) -> dict[Path, bytes]:
        changed = {}
        for one in kept:
            state = self._state(one)
            if best := _best_in(state):
                state["best_model_checkpoint"] = best if best in [c.name for c in kept] else None
                changed[Path(one.name, _STATE)] = f"{json.dumps(state, indent=2)}\n".encode()
        return changed

    def remove(self, checkpoint: Checkpoint) -> None:
        super().remove(checkpoint)
        folder = self.root / checkpoint.name
        if folder.is_dir() and not any(folder.iterdir()):  # as a kill can leave it
            folder.rmdir()

    def _names(self) -> list[str]:
        matches = [_NAME.fullmatch(path.name) for path in self.root.iterdir() if path.is_dir()]
        return [m[0] for m in sorted(filter(None, matches), key=lambda m: (int(m[2]), m[0]))]

    def _has_model_on_top(self) -> bool:
        purposes = {file.purpose for file in self._files(_TOP)}
        described = _SETTINGS in purposes or (self.root / "training_args.bin").exists()
        return described and _WEIGHTS in purposes

    def _files(self, name: str) -> list[File]:
        folder = self.root / name
        paths = [p for p in folder.iterdir() if not p.is_dir()] if name == _TOP else walk(folder)
        inside = sorted(path.relative_to(folder).as_posix() for path in paths)
        known = [_KNOWN[0], _CARD, *_KNOWN[1:]] if "adapter_config.json" in inside else _KNOWN
        return [
            File(Path(name, path), purpose, resumes, serves)
            for pattern, purpose, resumes, serves in known
            for path in inside
            if re.fullmatch(pattern, path)
        ]

    def _checkpoint(self, name: str) -> Checkpoint:
        files, match = self._files(name), _NAME.fullmatch(name)
        problem = self.finding(lambda folder: self._look(folder, files), self.root / name)
        if all(file.purpose != _OPTIMIZER for file in files):
            files = [replace(file, resumes=False) for file in files]
        if match and match[1]:
            problem = problem or f"{name} was never given its final name"
        return Checkpoint(name, int(match[2]) if match else None, files, problem=problem)

    def _look(self, folder: Path, files: Sequence[File]) -> None:
        if folder != self.root:
            formats.read_object(folder / _STATE)
        if all(file.purpose != _WEIGHTS for file in files):
            raise Damaged(folder / _MODELS[0], "is missing")
        if any(folder.glob("*model-*-of-*")) and not any(folder.glob("*.index.json")):
            raise Damaged(folder / f"{_MODELS[0]}.index.json", "is missing")
        if any(folder.glob("adapter_model.*")):
            formats.read_object(folder / "adapter_config.json")
        for path in dict.fromkeys([*_model_files(folder), *(self.root / f.path for f in files)]):
            formats.check_structure(path)

    def _state(self, checkpoint: Checkpoint) -> dict[str, Any]:
        file = self.root / checkpoint.name / _STATE
        return {} if self.finding(formats.read_object, file) else formats.read_object(file)

    def _ranked(self, found: Sequence[Checkpoint]) -> list[str]:
        state = next(filter(None, map(self._state, reversed(found))), {})
        scores = _scores(state)
        scored = [one for one in found if one.step in scores and not one.problem]
        ranked = [one.name for one in sorted(scored, key=lambda one: scores[one.step])]
        return [one.name for one in found if one.name == _best_in(state)] + ranked


def _lost(checkpoint: Checkpoint, before: Checkpoint | None) -> str | None:
    """The Trainer goes on without these files, but not as the same run."""
    has = {file.purpose for file in checkpoint.files}
    had = {file.purpose for file in before.files} if before else set()
    names = {file.path.name for file in checkpoint.files}
    missing = {
        "optimizer.pt": _SCHEDULE in has and _OPTIMIZER not in has,
        "scheduler.pt": "optimizer.pt" in names and _SCHEDULE not in has,
        "rng_state.pth": _OPTIMIZER in has and _RANDOM in had - has,
        "config.json": _SETTINGS in had - has,
    }
    return next((f"{checkpoint.name}/{name} is missing" for name in missing if missing[name]), None)


def _model_files(folder: Path) -> list[Path]:
    for name in _MODELS:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = formats.read_object(index).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise Damaged(index, "has no weight_map")
            return sorted({folder / parts_of(str(shard))[-1] for shard in shards.values()})
    return []


def _best_in(state: dict[str, Any]) -> str | None:
    path = state.get("best_model_checkpoint")
    return parts_of(path)[-1] if isinstance(path, str) else None


def _scores(state: dict[str, Any]) -> dict[int | None, float]:
    """By step, and lower is better. The state has the best score, but not the metric's name."""
    history, best = state.get("log_history"), state.get("best_metric")
    columns: dict[str, dict[int | None, float]] = {}
    for row in history if isinstance(history, list) else ():
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            for name, value in row.items():
                if name.startswith("eval_") and isinstance(value, float) and math.isfinite(value):
                    columns.setdefault(name, {})[row["step"]] = value
    if best is None:
        return columns.get("eval_loss", {})
    for column in columns.values():
        if best in (min(column.values()), max(column.values())):
            sign = 1 if best == min(column.values()) else -1
            return {step: sign * value for step, value in column.items()}
    return {}
