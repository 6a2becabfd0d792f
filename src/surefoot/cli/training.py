"""`demo`, `train`, `check` and `replay`."""

from __future__ import annotations

import re
import shlex
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli import options
from surefoot.errors import InputError
from surefoot.events import describe
from surefoot.report import formatting
from surefoot.utils.files import to_json
from surefoot.utils.run_paths import CONFIG

if TYPE_CHECKING:
    from surefoot.config.schema import Settings

_MAX_PROBLEMS_ON_TERMINAL = 20
"""How many problems of one code `check` shows on a terminal. A wrong path can cause millions."""


def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder for the sample data and the run.")
    ],
    task: Annotated[
        str, typer.Option("--task", metavar="TASK", help="tagging, seq2seq or speech.")
    ] = "tagging",
    rows: Annotated[
        int | None,
        typer.Option(min=20, metavar="N", help="How many training examples to write: 20 or more."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write sample data and a config into DIR, then train on them."""
    from surefoot.commands.demo import write_demo

    config = write_demo(folder, task, rows)
    _train(_settings([config], None), False, as_json)
    run, dev, new = (shlex.quote(str(folder / name)) for name in ("run", "dev.jsonl", "new.txt"))
    print(f"Next:\n  surefoot eval {run} {dev}\n  surefoot predict {run} {new}", file=sys.stderr)


def train(
    config: options.Config = None,
    task: options.Task = None,
    train: options.Train = None,
    dev: options.Dev = None,
    model: options.Model = None,
    out: options.Out = None,
    workers: options.Workers = None,
    init_from: options.InitFrom = None,
    fresh: options.Fresh = False,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Train a model, or resume a run.

    To resume, run the same command again.

    \b
    The settings most often changed:
      --set train.epochs=10            or train.steps, train.minutes
      --set optim.lr=1e-4              the learning rate
      --set batch.size=4096            tokens, or seconds of audio, per step
      --set precision.dtype=fp16       or bf16
      --set device=cpu                 or cuda
      --set memory.limit=8GB           RAM, for all workers together
      --set checkpoints.max_size=10GB  the disk budget
    """
    flags = {"task": task, "train": train, "dev": dev, "model": model, "out": out}
    _train(
        _settings(config, assignments, workers=workers, init_from=init_from, **flags),
        fresh,
        as_json,
    )


def check(
    config: options.Config = None,
    task: options.Task = None,
    train: options.Train = None,
    dev: options.Dev = None,
    model: options.Model = None,
    out: options.Out = None,
    workers: options.Workers = None,
    init_from: options.InitFrom = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Check as if starting over. Nothing is moved.")
    ] = False,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Check the data and settings for problems, without training."""
    from surefoot.commands.check import check
    from surefoot.report.terminal import Terminal

    flags = {"task": task, "train": train, "dev": dev, "model": model, "out": out}
    settings = _settings(config, assignments, workers=workers, init_from=init_from, **flags)
    seen: Counter[str] = Counter()
    most = _MAX_PROBLEMS_ON_TERMINAL if sys.stdout.isatty() else sys.maxsize
    # With --json, problems are spooled to disk, so that an error cannot leave half an object.
    with Terminal() as terminal, tempfile.TemporaryFile("w+", encoding="utf-8") as spool:

        def on_problem(problem: dict[str, Any]) -> None:
            seen[code := problem["code"]] += 1
            if as_json:
                spool.write(to_json(problem) + "\n")
            elif seen[code] <= most:
                print(describe(problem))
            elif seen[code] == most + 1:
                print(f"There are more {code} problems. To list all, send the output to a file.")

        verdict = check(settings, fresh, on_problem, terminal)
        if as_json:
            spool.seek(0)
            print(to_json(verdict)[:-1] + ', "problems": [', end="")
            sys.stdout.writelines(("," if n else "") + line[:-1] for n, line in enumerate(spool))
    print("]}" if as_json else formatting.check_result(verdict))
    raise typer.Exit(0 if verdict["ok"] else 2)


def replay(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run in which a batch failed.")],
    step: Annotated[
        int | None,
        typer.Argument(metavar="STEP", help="The step that failed. Default: the last that did."),
    ] = None,
    task: options.OwnTask = None,
    as_json: options.Json = False,
) -> None:
    """Rerun a failed batch, and show where NaN or inf first appears."""
    from surefoot.commands.replay import replay

    with redirect_stdout(sys.stderr):  # keep what the task prints out of the result
        result = replay(run, step, task)
    print(to_json(result) if as_json else formatting.replay(result))


def _settings(paths: list[Path] | None, assignments: list[str] | None, **flags: Any) -> Settings:
    from surefoot.config.loader import parse_assignments, read_settings

    config = _config(paths or [], (flags.get("train") or []) + (flags.get("dev") or []))
    return read_settings(config, parse_assignments(assignments or ()), **flags)


def _config(paths: list[Path], data: list[str]) -> Path | None:
    """Return the config among the positional arguments, and refuse a value that lacks its flag."""
    for path in paths:
        if re.fullmatch(r"[\w.]+=.*", str(path)) and not path.exists():
            raise InputError(f"Each setting takes its own flag: --set {shlex.quote(str(path))}")
        if (path / CONFIG).is_file():
            raise InputError(
                f"{path} is a folder. Name its config: {shlex.quote(str(path / CONFIG))}"
            )
        if path.is_dir() or path.suffix in {Path(one).suffix for one in data} - {""}:
            raise InputError(
                f"{path} is not a config. For data, give each path its own --train or --dev, "
                "and put a glob in quotes."
            )
    if len(paths) > 1:
        raise InputError(
            f"Only one path, the config, may stand without a flag, and {paths[0]} and {paths[1]} "
            "both do. Give each data path its own --train or --dev, and put a glob in quotes."
        )
    return paths[0] if paths else None


def _train(settings: Settings, fresh: bool, as_json: bool) -> None:
    from surefoot.api import train_with
    from surefoot.run.job import run_folder
    from surefoot.run.warm_start import with_task_from_model
    from surefoot.utils.resources import keep_pandas_unloaded

    keep_pandas_unloaded()
    summary = train_with(settings, fresh)
    if "rank" not in summary:  # only rank 0 prints the summary
        print(to_json(summary) if as_json else formatting.summary(summary), flush=True)
        where = settings.out or run_folder(with_task_from_model(settings, fresh))
        print(f"The model and report.html are in {where}.", file=sys.stderr)
