"""The files of a run folder."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from surefoot import layout
from surefoot.checkpoints.store import DAMAGED, Store
from surefoot.data.corpus import Problem
from surefoot.errors import InputError
from surefoot.events import EventLog
from surefoot.files import LOCK, locked, read_versioned, rename, replacing, to_json, write_json
from surefoot.training.inputs import Inputs
from surefoot.training.job import BUDGETS
from surefoot.training.settings import Settings, nest

FORMAT = 1
# In the order that `--fresh` moves them: what a kill halfway leaves can still be resumed.
_CONTENTS = (
    layout.SUMMARY,
    layout.REPORT,
    layout.TENSORBOARD,
    layout.FAILURES,
    layout.MODEL,
    layout.CHECKPOINTS,
    layout.QUARANTINE,
    layout.EVENTS,
    layout.CONFIG,
    layout.RECORD,
)
# Data may move, and is compared by content. Every setting that is not here is fixed for a run.
MAY_CHANGE = (
    "out",
    "device",
    "data.train",
    "data.dev",
    "data.cache_",
    *BUDGETS,
    "train.eval_every",
    "train.patience",
    "batch.micro",
    "precision.",
    "memory.",
    "guard.",
    "checkpoints.",
    "parallel.",
    "report.",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = Store(path / layout.CHECKPOINTS)
        self.model, self.events = path / layout.MODEL, path / layout.EVENTS
        self._summary, self.quarantine = path / layout.SUMMARY, path / layout.QUARANTINE
        self._bytes_of_unread = 0
        """The quarantine begins with the rows that could not be read."""

    def check_usable(self) -> None:
        """Refuse a place where a run would write over something else."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a folder that can be written. Give another --out.")
        foreign = [name for name in _CONTENTS if (self.path / name).exists()]
        if foreign and layout.RECORD not in foreign:
            raise InputError(
                f"{self.path} is not a Surefoot run, and has its own {foreign[0]}. "
                "Give another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        got_in = False
        try:
            with locked(self.path, "give another --out"):
                got_in = True
                yield
        finally:
            if (
                got_in and created and not (self.path / layout.RECORD).exists()
            ):  # refused: leave no trace
                (self.path / LOCK).unlink(missing_ok=True)
                for folder in itertools.takewhile(lambda f: not any(f.iterdir()), created):
                    folder.rmdir()

    def record(self) -> dict[str, Any] | None:
        """How the run was started, or None if it has trained nothing that could be spoiled."""
        if self.store.saved() or self.store.matching(DAMAGED):
            return read_versioned(self.path / layout.RECORD, FORMAT)
        if self.model.exists():
            raise InputError(
                f"{self.path} has a model but no checkpoint to go on from. "
                "Give another --out, or --fresh to set it aside."
            )
        return None

    def summary(self) -> dict[str, Any] | None:
        """None if there is none to be read. Running to the end writes it again."""
        try:
            return read_versioned(self._summary, FORMAT)
        except InputError:
            return None

    def begin(self, given: Settings, settings: Settings, inputs: Inputs) -> None:
        """Write down what is about to run. Until it ends there is no summary, and no old report."""
        self._summary.unlink(missing_ok=True)
        (self.path / layout.REPORT).unlink(missing_ok=True)
        values = {k: v for k, v in settings.flat().items() if not k.startswith(MAY_CHANGE)}
        earlier = self.record()
        chosen = earlier["chosen"] if earlier else sorted(given.chosen().keys() & values.keys())
        record: dict[str, Any] = {
            "settings": values,
            "chosen": chosen,
            "data": fingerprints(inputs),
        }
        if vocabulary := inputs.splits["train"].vocabulary:
            record["vocabulary"] = vocabulary
        write_json(self.path / layout.RECORD, {"format": FORMAT, **record})
        with replacing(self.path / layout.CONFIG) as file:
            yaml.safe_dump(_portable(settings, given), file, sort_keys=False, allow_unicode=True)
        with replacing(self.quarantine) as file:
            file.writelines(to_json(problem) + "\n" for problem in inputs.problems())
        self._bytes_of_unread = self.quarantine.stat().st_size

    def open_quarantine(self, found: list[Problem]) -> EventLog:
        """Each time that workers start, with the rows that had failed by their checkpoint.

        It needs no room on the disk.
        """
        os.truncate(self.quarantine, self._bytes_of_unread)
        log = EventLog(self.quarantine)
        for problem in found:
            log.write(problem)
        return log

    def end(self, summary: dict[str, Any]) -> dict[str, Any]:
        write_json(self._summary, {"format": FORMAT, **summary})
        return read_versioned(self._summary, FORMAT)

    def set_aside(self) -> Path | None:
        present = [name for name in _CONTENTS if (self.path / name).exists()]
        if not present:
            return None
        places = (self.path / layout.SET_ASIDE / str(number) for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir(parents=True)
        for name in present:
            rename(self.path / name, aside / name)
        return aside


def fingerprints(inputs: Inputs) -> dict[str, list[str]]:
    return {name: [e.digest for e in corpus.entries] for name, corpus in inputs.splits.items()}


def _portable(settings: Settings, given: Settings) -> dict[str, Any]:
    """The settings as a config that resumes this run from any working folder, on any machine."""
    flat = settings.flat() | {"out": "."}
    # Chosen afresh each time. A default budget written here would also block a raised one.
    open_ = ("device", "parallel.", *BUDGETS)
    flat |= {key: value for key, value in given.flat().items() if key.startswith(open_)}
    for key in ("data.train", "data.dev"):
        flat[key] = [os.path.abspath(os.path.expanduser(path)) for path in flat[key]]
    if settings.data.cache_dir:
        flat["data.cache_dir"] = os.path.abspath(os.path.expanduser(settings.data.cache_dir))
    return nest(flat)
