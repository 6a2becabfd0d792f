"""The progress display, on standard error: a live bar on a terminal, plain lines anywhere else."""

import os
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from surefoot.events import Event, Thinner
from surefoot.files import is_disk_full
from surefoot.report import words

_SECONDS_BETWEEN_LINES = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `| tee`. The run must still save, so the display just goes dark."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    """A listener, and a context manager that gives the terminal back as it found it."""

    def __init__(self) -> None:
        self._console = _Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(16),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._thinner = Thinner()
        self._unit, self._last_line = "", time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def __call__(self, entry: Event) -> None:
        try:
            self._show(entry)
        except OSError as error:  # sent to a file on a full disk. No view may stop the run.
            if not is_disk_full(error):
                raise

    def _show(self, entry: Event) -> None:
        match entry["kind"]:
            case "reading":
                text = f"reading file {entry['done'] + 1} of {entry['files']}"
                self._status(entry["done"] / entry["files"], f"{text}, {entry['examples']:,} rows")
            case "cached" | "end":
                self._clear()
            case "start":
                self._unit, self._last_line = entry["unit"], -_SECONDS_BETWEEN_LINES
                self._console.print(words.start(entry))
            case "progress":
                self._status(entry["progress"], words.progress(entry, self._unit))
            case "evaluation":
                text = f"step {entry['step']:,}  dev  {words.scores(entry['scores'])}"
                if left_out := entry["scores"]["excluded"]:
                    text += f"  {left_out:,} left out"
                self._console.print(text + ("  (best)" if entry["best"] else ""))
            case "final-evaluation":
                self._clear()
                self._console.print(
                    f"Scoring the best model on all {entry['examples']:,} examples."
                )
            case "notice" | "incident":
                if message := self._thinner(entry):
                    self._console.print(message, style="yellow")

    def _status(self, done: float, text: str) -> None:
        if self._console.is_interactive:
            self._bar.update(self._task, completed=done, description=text)
            self._bar.start()
            self._bar.refresh()
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self._console.print(f"{done:4.0%}  {text}")

    def _clear(self) -> None:
        if self._console.is_interactive:
            self._bar.stop()
