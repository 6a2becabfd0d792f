"""Lightning's `checkpoints/`, the version folder around it, or a log folder of many versions.

Nothing shows whether one version went on from another, so the last and the best of each stay.
"""

import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from surefoot.checkpoints.inventory import Checkpoint, File
from surefoot.foreign.formats import FileReader
from surefoot.foreign.reader import Damaged, parts_of, with_roles
from surefoot.foreign.torch_file import TorchFile

_PLACES = ("", "checkpoints/", "*/checkpoints/", "lightning_logs/*/checkpoints/")
_LAST = re.compile(r"last(?:-v(\d+))?\.ckpt")
_AUTOMATIC = re.compile(r"(epoch|step)=\d")

Metric = tuple[str, str]
"""What a ModelCheckpoint monitors, and `min` or `max`."""


@dataclass
class _Saved:
    checkpoint: Checkpoint
    scores: dict[Metric, dict[str, float]] = field(default_factory=dict)
    """By the path at the time of saving."""
    mentions: list[str] = field(default_factory=list)
    """Every path that its ModelCheckpoints knew."""

    @property
    def last(self) -> int:
        """0 for `last.ckpt`, 1 for `last-v1.ckpt` and so on, and otherwise -1."""
        matches = (_LAST.fullmatch(file.path.name) for file in self.checkpoint.files)
        return max((int(match[1] or 0) for match in matches if match), default=-1)

    def is_at(self, path: str) -> bool:
        own = Path(self.checkpoint.name).relative_to(_version(self.checkpoint.name)).parts
        return tuple(parts_of(path)[-len(own) :]) == own


class LightningFolder(FileReader):
    kind = "lightning"

    def recognised(self) -> bool:
        return any(map(self._read, self._paths()))

    def checkpoints(self) -> list[Checkpoint]:
        found: list[Checkpoint] = []
        scores: dict[Metric, dict[str, float]] = defaultdict(dict)
        latest, metric = None, None
        for version in self._versions():
            own, held = _scores(version), {}
            for monitored, values in own.items():
                scores[monitored] |= values
                held[_ranked(monitored, values)[0]] = f"it has its version's best {monitored[0]}"
            metric = next(iter(own), metric)
            if last := _last(version):
                held[last.name] = "it is its version's last"
                latest = last.name if last.resumable else latest
            for one in version:
                why = held.get(one.checkpoint.name) or _why_held(one, version)
                found.append(replace(one.checkpoint, held=why))
        return with_roles(found, _ranked(metric, scores[metric]) if metric else [], latest)

    def other_files(self) -> list[File]:
        places = ("", "*/", "lightning_logs/*/")
        found = [path for place in places for path in self.root.glob(f"{place}hparams.yaml")]
        logs = [place + name for place in places for name in ("metrics.csv", "events.out.*")]
        settings = [File(p.relative_to(self.root), "hyperparameters") for p in sorted(found)]
        return [*settings, *self.logs(*logs)]

    def _paths(self) -> list[Path]:
        # A metric's name may hold a slash, and Lightning then makes a folder.
        patterns = [p + end for p in _PLACES for end in ("*.ckpt", "epoch=*/*.ckpt")]
        found = {path for pattern in patterns for path in self.root.glob(pattern)}
        return sorted(p for p in found if not p.is_dir() and not p.name.startswith("._"))

    def _versions(self) -> list[list[_Saved]]:
        paths = self._paths()
        real = {os.path.realpath(path): path for path in paths if not path.is_symlink()}
        links = {p: real.get(os.path.realpath(p)) for p in paths if p.is_symlink()}
        versions: dict[Path, list[_Saved]] = defaultdict(list)
        for path in paths:
            if not links.get(path) and (saved := self._read(path)):
                one = saved.checkpoint
                names = [link.relative_to(self.root) for link in links if links[link] == path]
                files = [File(name, f"a link to {path.name}") for name in names]
                saved.checkpoint = replace(one, files=[*files, *one.files])
                versions[_version(one.name)].append(saved)

        def age(folder: Path) -> tuple[int, float]:
            number = re.search(r"version_(\d+)", folder.as_posix())
            times = ((self.root / s.checkpoint.name).lstat().st_mtime for s in versions[folder])
            return int(number[1]) if number else -1, max(times)

        return [sorted(versions[folder], key=_place) for folder in sorted(versions, key=age)]

    def _read(self, path: Path) -> _Saved | None:
        name = path.relative_to(self.root).as_posix()
        whole = File(Path(name), "weights and optimizer state", resumes=True, serves=True)
        try:
            file = TorchFile(path)
            if file.get("pytorch-lightning_version") is None:
                return None
            scores, mentions = _callbacks(file)
        except Damaged as error:
            if not (_AUTOMATIC.search(name) or _LAST.fullmatch(path.name) or _begun(path)):
                return None
            number = re.search(r"step=(\d+)", name)
            step = int(number[1]) if number else None
            return _Saved(Checkpoint(name, step, [whole], problem=self.told(error)))
        if file.get("optimizer_states") is None:
            whole = replace(whole, purpose="weights", resumes=False)
        step = file.get("global_step") if isinstance(file.get("global_step"), int) else None
        return _Saved(Checkpoint(name, step, [whole]), scores, mentions)


def _begun(path: Path) -> bool:
    """Whether it starts as a zip does. TensorFlow and others also end names in .ckpt."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(2) == b"PK"


def _version(name: str) -> Path:
    folder = Path(name).parent
    return folder.parent if folder.name.startswith("epoch=") else folder


def _place(saved: _Saved) -> tuple[float, int, str]:
    step = saved.checkpoint.step
    return math.inf if step is None else step, saved.last, saved.checkpoint.name


def _callbacks(file: TorchFile) -> tuple[dict[Metric, dict[str, float]], list[str]]:
    scores, mentions = {}, list[Any]()
    callbacks = file.get("callbacks")
    for key, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if not isinstance(state, dict) or "best_model_path" not in state:
            continue
        others = state.get("best_k_models")
        pairs = [(state["best_model_path"], state.get("best_model_score"))]
        pairs += others.items() if isinstance(others, dict) else ()
        known = {path: file.number(score) for path, score in pairs if _text(path)}
        mentions += filter(_text, [*known, state.get("last_model_path")])
        values = {path: n for path, n in known.items() if n is not None and not math.isnan(n)}
        if _text(state.get("monitor")) and values:
            mode = "max" if "'mode': 'max'" in _text(key) else "min"
            if "'mode'" not in _text(key):  # before 1.5 only the best so far was recorded
                values = dict.fromkeys(values, -(file.number(file.get("global_step")) or 0))
            scores[state["monitor"], mode] = values
    return scores, mentions


def _text(value: object) -> str:
    """`str` of anything else in a pickle may have no end."""
    return value if isinstance(value, str) else ""


def _scores(version: list[_Saved]) -> dict[Metric, dict[str, float]]:
    """By name. Each file knows the scores up to its own time, and later ones have the last word."""
    by_path: dict[Metric, dict[str, float]] = defaultdict(dict)
    for saved in version:
        for metric, values in saved.scores.items():
            by_path[metric] |= values
    by_name: dict[Metric, dict[str, float]] = defaultdict(dict)
    for metric, values in by_path.items():
        for path, score in values.items():
            for saved in version:
                if saved.is_at(path):
                    by_name[metric][saved.checkpoint.name] = score
    return by_name


def _ranked(metric: Metric, scores: dict[str, float]) -> list[str]:
    return sorted(scores, key=scores.__getitem__, reverse=metric[1] == "max")


def _last(version: list[_Saved]) -> Checkpoint | None:
    complete = [saved for saved in version if not saved.checkpoint.problem]
    choices = [saved for saved in complete if saved.checkpoint.resumable] or complete
    lasts = [saved for saved in choices if saved.last >= 0]
    if lasts and (newest := max(lasts, key=lambda saved: saved.last)) is not lasts[-1]:
        return newest.checkpoint  # a later run in the same folder, which has come less far
    return choices[-1].checkpoint if choices else None


def _why_held(saved: _Saved, version: list[_Saved]) -> str | None:
    one = saved.checkpoint
    if saved.last >= 0:
        return "it is the last of a run"
    if one.problem or any(map(saved.is_at, saved.mentions)):
        return None
    if any(saved.is_at(path) for other in version for path in other.mentions):
        return None
    if not one.resumable:
        return "its score is not recorded, so it may be the best"
    return "it was saved or renamed by hand"
