"""What a trainer prints: whole, or pasted among other text, from one rank or several."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from surefoot.data.text import lines
from surefoot.foreign.logs import messages, trainer
from surefoot.foreign.logs.series import NUMBER, Line, Log, numbers

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PAIR = re.compile(rf"""(?<![\w/.-])([A-Za-z][\w/.-]{{0,80}})['"]?\s?[=:] ?['"]?({NUMBER})(?!\w)""")
_ICEFALL = re.compile(r"Epoch (\d{1,9}), (?:batch (\d{1,12}),|(validation))")
_LIGHTNING = re.compile(r"Epoch (\d{1,9}):.{0,1000}? (\d{1,12})/(\d{1,12}) \[(.*)\]")
_SPACY_COLUMN = re.compile(r"LOSS [\w.]+|[\w.#]+")
_NAMES = {
    "icefall": r"icefall|\[(?:asr_datamodule|scaling|train)\.py:\d+\]",
    "transformers": r"transformers/trainer\.py|\*{5} Running training",
    "lightning": r"lightning/pytorch|pytorch_lightning|TPU available: ",
    "spacy": r"spacy/(?:training|cli)|Initializing pipeline",
}
_TOOL = re.compile("|".join(f"(?P<{tool}>{pattern})" for tool, pattern in _NAMES.items()))
_BATCHES_IN_EPOCH = 1e7  # more than any has, which keeps an epoch's batches in their order


def read(paths: Iterable[Path]) -> Log:
    reader = _Reader()
    for path in paths:
        for line in _lines(path):
            reader.take(line)
    reader.log.tool = max(reader.votes, key=reader.votes.__getitem__, default="unknown")
    return reader.log


def _lines(path: Path) -> Iterator[Line]:
    """A progress bar draws many on one."""
    for number, text in enumerate(lines(path), 1):
        for part in filter(None, _COLOURS.sub("", text).split("\r")):
            yield Line(str(path), number, part)


class _Reader:
    def __init__(self) -> None:
        self.log, self.votes = Log("unknown", holds_errors=True), Counter[str]()
        self._columns: list[str] = []
        self._time, self._bar = 0.0, ""

    def take(self, line: Line) -> None:
        for tool, parse in _PARSERS.items():
            if parse(self, line):
                self.votes[tool] += 10
                break
        if named := _TOOL.search(line.text):
            self.votes[str(named.lastgroup)] += 1
        messages.notice(self.log, line)  # it may follow a progress bar on the same line

    def icefall(self, line: Line) -> bool:
        if not (match := _ICEFALL.search(line.text)):
            return False
        text = line.text[match.end() :]
        if match[3]:
            row = _pairs(text, "valid_")
        else:
            self._time = (int(match[1]) - 1) * _BATCHES_IN_EPOCH + int(match[2])
            own, _, rest = text.partition("tot_loss[")
            running, _, rest = rest.partition("]")
            row = _pairs(own) | _pairs(running, "tot_") | _pairs(rest)
        self.log.half = True if "grad_scale" in row else self.log.half
        self.log.add(row, self._time, line)
        return bool(row)

    def transformers(self, line: Line) -> bool:
        start = line.text.find("{'")
        row = _pairs(line.text[start:]) if start >= 0 else {}
        if "epoch" not in row or not row.keys() & {"loss", "eval_loss", "train_loss"}:
            return False
        trainer.add(self.log, row, row["epoch"], line._replace(text=line.text[start:]))
        return True

    def lightning(self, line: Line) -> bool:
        if not (match := _LIGHTNING.search(line.text)):
            return False
        row = _pairs(match[4])
        if self._bar != (shown := repr(row)) or "nan" in shown:  # it is drawn again unchanged
            self.log.add(row, int(match[1]) + int(match[2]) / max(1, int(match[3])), line)
        self._bar = shown
        return True

    def spacy(self, line: Line) -> bool:
        cells = line.text.split()
        if cells[:2] == ["E", "#"]:
            self._columns, self.log.losses_compare = _SPACY_COLUMN.findall(line.text), False
            return True
        if not cells or len(cells) != len(self._columns):
            return False
        row = numbers(dict(zip(self._columns, cells, strict=True)))
        if len(row) < len(cells):
            return False
        losses = {name: value for name, value in row.items() if name.startswith("LOSS")}
        self.log.add(losses | {"dev_score": row[self._columns[-1]]}, row["#"], line)
        return True


_PARSERS = {
    "icefall": _Reader.icefall,
    "transformers": _Reader.transformers,
    "lightning": _Reader.lightning,
    "spacy": _Reader.spacy,
}


def _pairs(text: str, prefix: str = "") -> dict[str, float]:
    return {prefix + name: float(value) for name, value in _PAIR.findall(text)}
