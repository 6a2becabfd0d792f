"""`ckpt prune`: read what stays, point the state files at it, and only then delete."""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from surefoot.checkpoints.choosing import Inspection
from surefoot.checkpoints.inventory import Checkpoint, Folder
from surefoot.checkpoints.keeping import reasons_to_keep, size
from surefoot.errors import InputError
from surefoot.files import replacing


def prune(folder: Folder, keep_last: int, keep_best: int, delete: bool) -> dict[str, Any]:
    with folder.exclusive() if delete else nullcontext():
        checkpoints = folder.checkpoints()
        reasons = reasons_to_keep(folder, checkpoints, keep_last, keep_best)
        inspection = Inspection(folder, checkpoints)
        if len(reasons) < len(checkpoints):
            reasons = _stand_ins(inspection, checkpoints, reasons) | reasons
        kept = [one for one in checkpoints if one.name in reasons]
        doomed = [one for one in checkpoints if one.name not in reasons]

        def row(one: Checkpoint) -> dict[str, Any]:
            return {"name": one.name, "bytes": size(folder, (file.path for file in one.files))}

        result = {
            "kind": folder.kind,
            "keep": [row(one) | {"kept_because": reasons[one.name]} for one in kept],
            "delete": [row(one) for one in doomed],
            "reclaimable_bytes": size(folder, (file.path for one in doomed for file in one.files)),
            "damage": inspection.damage,
            "deleted": delete,
        }
        if delete and doomed:
            if folder.checkpoints() != checkpoints:
                raise InputError(
                    f"{folder.root} changed while it was being read, so nothing was deleted. "
                    "Run the command again between two saves."
                )
            for path, content in folder.rewritten(kept).items():
                _replace(folder.root / path, content)
            for one in doomed:
                folder.remove(one)
    return result


def _stand_ins(
    inspection: Inspection, checkpoints: Sequence[Checkpoint], reasons: dict[str, str]
) -> dict[str, str]:
    """For each damaged checkpoint that stays, a whole one stays too."""
    more = {inspection.newest("deleted").name: "it is the newest whole one"}
    if best := inspection.best():
        more.setdefault(best.name, "it is the best whole one")
    for place, one in enumerate(checkpoints):
        if one.name in reasons and not one.problem and not inspection.whole(one) and one.in_series:
            earlier = (c for c in checkpoints[:place][::-1] if c.in_series and not c.problem)
            if found := inspection.first_whole(earlier):
                more.setdefault(found.name, f"{one.name} is damaged")
    return more


def _replace(path: Path, content: bytes) -> None:
    if path.exists() and path.read_bytes() == content:
        return
    with replacing(path) as file:
        file.buffer.write(content)
        if path.exists():
            shutil.copymode(path, file.name)
