"""The library's entry points."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from surefoot.errors import InputError, did_you_mean
from surefoot.events import ignore
from surefoot.report.terminal import Terminal
from surefoot.tasks.saved import SavedModel
from surefoot.training import supervisor
from surefoot.training.config import read_settings

if TYPE_CHECKING:
    from surefoot.training.predicting import Model

PathLike = str | os.PathLike[str]
Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["fp32", "bf16", "fp16"]


def train(
    config: PathLike | None = None,
    *,
    task: str | None = None,
    train: PathLike | Sequence[PathLike] | None = None,
    dev: PathLike | Sequence[PathLike] | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    init_from: PathLike | None = None,
    fresh: bool = False,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train or resume as `surefoot train` does, and return the run's summary.

    `settings` is `--set`: {"train.epochs": 3}. Raises `InputError` for bad input, `GaveUp` with a
    diagnosis, and `Stopped` once a signal has been answered with a checkpoint.
    """
    given = read_settings(
        Path(config) if config else None,
        settings or {},
        task=task,
        train=train,
        dev=dev,
        model=model,
        out=out,
        workers=workers,
        init_from=init_from,
    )
    with nullcontext(ignore) if quiet else Terminal() as listener:
        return supervisor.train(given, fresh, listener)


def load(
    path: PathLike,
    *,
    task: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "fp32",
    beam: int | None = None,
) -> Model:
    """Open a run's best model, or a model folder. Name the `task` if it is one of your own."""
    for name, value, choices in (("device", device, Device), ("dtype", dtype, Dtype)):
        if value not in get_args(choices):
            raise InputError(f"{name} is {value!r}. {did_you_mean(str(value), get_args(choices))}")
    saved = SavedModel.find(Path(path), task).with_options({} if beam is None else {"beam": beam})

    from surefoot.training.predicting import Model

    return Model(saved, device, dtype)
