"""The Python API: `train`, `load` and `export`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from surefoot.config.loader import read_settings
from surefoot.config.schema import Settings
from surefoot.data import in_memory
from surefoot.errors import InputError, did_you_mean
from surefoot.events import Event, ignore
from surefoot.exports import ExportDtype, Format
from surefoot.launch import supervisor
from surefoot.protocols import Dtype
from surefoot.remote import download, publish, urls
from surefoot.report import views
from surefoot.report.terminal import Terminal
from surefoot.run.datasets import open_cache
from surefoot.run.job import run_folder
from surefoot.tasks.model_folder import SavedModel

if TYPE_CHECKING:
    from surefoot.inference.predictor import Model

PathLike = str | os.PathLike[str]
Data = PathLike | Any
"""A path, a `datasets.Dataset` or `DatasetDict`, or an Arrow table."""
Device = Literal["auto", "cpu", "cuda"]


def train(
    config: PathLike | None = None,
    *,
    task: str | None = None,
    train: Data | Sequence[Data] | None = None,
    dev: Data | Sequence[Data] | None = None,
    model: PathLike | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    init_from: PathLike | None = None,
    fresh: bool = False,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train or resume as `surefoot train` does, and return the run's summary.

    `train` and `dev` take paths, Hugging Face datasets and Arrow tables, or a list of them.
    `settings` takes the keys of `--set`, as in {"train.epochs": 3}. Raises `InputError` for bad
    input, `GaveUp` if the run cannot continue, and `Stopped` after a signal, once a checkpoint
    has been saved.
    """
    data = {
        use: list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]
        for use, value in (("train", train), ("dev", dev))
        if value is not None
    }
    read = partial(
        read_settings,
        Path(config) if config else None,
        settings or {},
        task=task,
        model=model,
        out=out,
        workers=workers,
        init_from=init_from,
    )
    with ExitStack() as stack:
        if not all(in_memory.is_path(one) for some in data.values() for one in some):
            others = read()
            data = {"dev": others.data.dev} | data if others.data.dev else data
            cache = stack.enter_context(open_cache(others, ignore if quiet else _print_notice))
            data = in_memory.as_files(data, cache)  # they stay while the cache is open
        return train_with(read(**data), fresh, quiet)


def _print_notice(entry: Event) -> None:
    with Terminal() as display:
        display(entry)


def train_with(given: Settings, fresh: bool, quiet: bool = False) -> dict[str, Any]:
    """Train with settings that are already loaded, and attach the terminal and the reports."""
    with (
        nullcontext(ignore) if quiet else Terminal() as terminal,
        supervisor.local_run(given, fresh, terminal) as (settings, uploader),
        views.with_trackers(terminal, run_folder(settings), settings.report.trackers) as display,
    ):
        listener = views.with_files(display, run_folder(settings), settings.report.tensorboard)
        return supervisor.train(settings, fresh, listener, uploader)


def load(
    path: PathLike,
    *,
    task: str | None = None,
    device: Device = "auto",
    dtype: Dtype = "fp32",
    beam: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """Load a run's best model, or a model folder. Name the `task` if it is your own.

    `options` changes the task's options, as in {"n_best": 4}.
    """
    for name, value, choices in (("device", device, Device), ("dtype", dtype, Dtype)):
        if value not in get_args(choices):
            raise InputError(f"{name} is {value!r}. {did_you_mean(str(value), get_args(choices))}")
    saved = SavedModel.find(download.model(path), task)
    saved = saved.with_options(dict(options or {}) | ({} if beam is None else {"beam": beam}))

    from surefoot.inference.predictor import Model

    return Model(saved, device, dtype, saved.columns)


def export(
    run: PathLike,
    out: PathLike,
    *,
    format: Format = "safetensors",
    dtype: ExportDtype = "fp32",
    task: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a run's best model into the new folder `out`. Returns what `export --json` prints."""
    from surefoot.exports import exporting

    with publish.new_folder(out) as local:
        result = exporting.export(download.model(run), local, format, dtype, task, options or {})
    return result | {"out": urls.url_in(out) or result["out"]}
