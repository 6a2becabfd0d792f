"""An icefall recipe's `exp/`: `epoch-N.pt`, `checkpoint-N.pt`, and copies of the best epochs."""

import math
import re
from dataclasses import replace
from pathlib import Path

from surefoot.checkpoints.inventory import Checkpoint, File
from surefoot.foreign.formats import FileReader
from surefoot.foreign.reader import Damaged, with_roles
from surefoot.foreign.torch_file import TorchFile

_REGULAR = re.compile(r"(epoch|checkpoint)-(\d+)\.pt")
_BEST = "best-valid-loss.pt"
_APART = {
    r"best-valid-loss\.pt": "it has the best validation loss",
    r"best-train-loss\.pt": "it has the best training loss",
    r"pretrained\.pt|(epoch|iter)-\d+-avg-\d+.*\.pt": "it is an exported model",
    r"bad-model.*\.pt": "it is the model at a failure",
}


class IcefallFolder(FileReader):
    kind = "icefall"

    def recognised(self) -> bool:
        return bool(self.checkpoints())

    def checkpoints(self) -> list[Checkpoint]:
        found, best_epoch = [], {}
        for path in sorted(self.root.glob("*.pt")):
            held = next((why for name, why in _APART.items() if re.fullmatch(name, path.name)), "")
            if path.is_dir() or not (held or _REGULAR.fullmatch(path.name)):
                continue
            step, file, problem = _number(path.name, "checkpoint"), None, None
            try:
                file = TorchFile(path)
            except Damaged as error:
                problem = self.told(error)
            if file:
                if not isinstance(file.get("model"), dict):
                    continue
                if step is None and isinstance(file.get("batch_idx_train"), int):
                    step = file.get("batch_idx_train")
                if isinstance(epoch := file.get("best_valid_epoch"), int):
                    best_epoch[path.name] = epoch
            trains = not file or file.get("optimizer") is not None
            purpose = "weights and optimizer state" if trains else "weights"
            resumes = trains and not path.name.startswith("bad-model")
            files = [File(Path(path.name), purpose, resumes, serves=True)]
            found.append(
                Checkpoint(path.name, step, files, (), problem, held or None, in_series=not held)
            )
        found = _in_order(found)
        newest = next((best_epoch[c.name] for c in found[::-1] if best_epoch.get(c.name)), None)
        names = [one.name for one in found]
        return with_roles(found, [name for name in (_BEST, f"epoch-{newest}.pt") if name in names])

    def other_files(self) -> list[File]:
        batches = sorted(self.root.glob("batch-*-*.pt"))
        failed = [File(Path(path.name), "a batch that failed") for path in batches]
        return [*failed, *self.logs("log/log-*", "log-*", "tensorboard/events.out.tfevents.*")]

    def notes(self) -> list[str]:
        return [
            "icefall's --avg reads earlier checkpoints too. "
            "Export before you prune, or keep them with --keep-last."
        ]


def _number(name: str, kind: str) -> int | None:
    match = _REGULAR.fullmatch(name)
    return int(match[2]) if match and match[1] == kind else None


def _in_order(found: list[Checkpoint]) -> list[Checkpoint]:
    """An epoch whose step is not known goes just before the next epoch whose step is."""
    epochs = {n: one for one in found if (n := _number(one.name, "epoch")) is not None}
    places, place = {}, math.inf
    for number, one in sorted(epochs.items(), reverse=True):
        place = place if one.step is None else one.step
        places[one.name] = (place, True, number)
    found = sorted(found, key=lambda c: places.get(c.name, (c.step or 0, c.in_series, -1)))
    batches = [n for n, one in enumerate(found) if one.in_series and one.name not in places]
    if batches and any(one.step is None and not one.problem for one in epochs.values()):
        found[batches[-1]] = replace(found[batches[-1]], held="it may be later than the epochs")
    return found
