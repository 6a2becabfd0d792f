"""Logs that hold only figures: Lightning's `metrics.csv`, and TensorBoard's event files."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from surefoot.data.text import lines
from surefoot.errors import InputError
from surefoot.foreign.logs import trainer
from surefoot.foreign.logs.series import Line, Log, numbers

_LINES_OF_TITLE = 10
_TAGS = {"train/grad_norm": "transformers", "train/tot_loss": "icefall", "hp_metric": "lightning"}


def header_in(head: str) -> tuple[int, str] | None:
    """The line and the separator of a table's header that has steps. A title may stand above."""
    for number, text in enumerate(head.lower().split("\n")[:_LINES_OF_TITLE], 1):
        for separator in ",;\t":
            if separator in text and "step" in (n.strip('"\r ') for n in text.split(separator)):
                return number, separator
    return None


def read_csv(path: Path, header: int, separator: str) -> Log:
    log, names = Log("lightning"), list[str]()
    rows = csv.reader(
        (t * (n >= header) for n, t in enumerate(lines(path), 1)), delimiter=separator
    )
    try:
        for cells in filter(None, rows):
            if not names:
                names = [name.strip().lower() for name in cells]
                continue
            cells = [cell.replace(",", ".") for cell in cells]  # as a spreadsheet may save them
            row = numbers(dict(zip(names, cells, strict=False)))
            line = Line(str(path), rows.line_num, _shown(row))
            log.add(row, row.get("step", log.rows), line)
    except csv.Error as error:
        raise InputError(f"{path}:{rows.line_num}: {error}. Mend that line.") from error
    return log


def read_events(paths: list[Path]) -> Log:
    rows: dict[tuple[Path, int], dict[str, float]] = defaultdict(dict)
    for path in paths:
        for step, tag, value in _scalars(path):
            rows[path, step][tag] = value
    tags = {tag for row in rows.values() for tag in row}
    log = Log(next((tool for tag, tool in _TAGS.items() if tag in tags), "unknown"))
    for (path, step), row in rows.items():
        line = Line(str(path), None, _shown({"step": step} | row))
        if log.tool == "transformers":
            own = {tag.removeprefix("train/"): value for tag, value in row.items()}
            trainer.add(log, own, step, line)
        else:
            log.add(row, step, line)
    return log


def _scalars(path: Path) -> Iterator[tuple[int, str, float]]:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    for event in EventFileLoader(str(path)).Load():
        for value in event.summary.value:
            single = value.HasField("tensor") and not value.tensor.tensor_shape.dim
            if single and (number := make_ndarray(value.tensor)).dtype.kind in "fi":
                yield event.step, value.tag, float(number)


def _shown(row: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.7g}" for name, value in row.items())
