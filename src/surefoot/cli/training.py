"""`demo`, `train`, `check` and `replay`."""

from __future__ import annotations

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli import options
from surefoot.events import describe
from surefoot.files import to_json
from surefoot.report import words

if TYPE_CHECKING:
    from surefoot.training.settings import Settings


def demo(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the corpus and run go.")],
    task: Annotated[str, typer.Option(help="The task to show.")] = "tagging",
    rows: Annotated[int | None, typer.Option(min=20, help="Training examples to write.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a sample corpus and a config into DIR, then train on it."""
    from surefoot.tasks.demo import write_demo

    config = write_demo(folder, task, rows)
    _train(_settings(config, None), False, as_json)
    print(
        f"Next:\n  surefoot eval {folder / 'run'} {folder / 'dev.jsonl'}\n"
        f"  surefoot predict {folder / 'run'} {folder / 'new.txt'}",
        file=sys.stderr,
    )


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
    """Train a model. The same command again resumes."""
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
    fresh: options.Fresh = False,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Find what would go wrong in train, and train nothing."""
    from surefoot.report.terminal import Terminal
    from surefoot.training import checking

    flags = {"task": task, "train": train, "dev": dev, "model": model, "out": out}
    settings = _settings(config, assignments, workers=workers, init_from=init_from, **flags)
    # Problems wait on disk, not in memory, so that an error cannot leave half an object printed.
    with Terminal() as terminal, tempfile.TemporaryFile("w+", encoding="utf-8") as spool:

        def on_problem(problem: dict[str, Any]) -> None:
            if as_json:
                spool.write(to_json(problem) + "\n")
            else:
                print(describe(problem))

        verdict = checking.check(settings, fresh, on_problem, terminal)
        if as_json:
            spool.seek(0)
            print(to_json(verdict)[:-1] + ', "problems": [', end="")
            sys.stdout.writelines(("," if n else "") + line[:-1] for n, line in enumerate(spool))
    print("]}" if as_json else words.verdict(verdict))
    raise typer.Exit(0 if verdict["ok"] else 2)


def replay(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run in which a batch failed.")],
    step: Annotated[
        int | None, typer.Argument(metavar="[STEP]", help="[default: the last]")
    ] = None,
    task: options.OwnTask = None,
    as_json: options.Json = False,
) -> None:
    """Run a batch that failed again, and show where values and gradients leave range."""
    from surefoot.training import replaying

    with redirect_stdout(sys.stderr):  # whatever the task prints
        result = replaying.replay(run, step, task)
    print(to_json(result) if as_json else words.replay(result))


def _settings(config: Path | None, assignments: list[str] | None, **flags: object) -> Settings:
    from surefoot.training.config import parse_assignments, read_settings

    return read_settings(config, parse_assignments(assignments or ()), **flags)


def _train(settings: Settings, fresh: bool, as_json: bool) -> None:
    from surefoot.api import train_with

    summary = train_with(settings, fresh)
    if "rank" not in summary:  # rank 0 speaks for all
        print(to_json(summary) if as_json else words.summary(summary))
