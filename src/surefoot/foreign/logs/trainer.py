"""The transformers Trainer's figures, as it prints them and as `trainer_state.json` has them."""

import json
import math
import re
from pathlib import Path

from surefoot.data.text import pieces, too_large
from surefoot.errors import InputError
from surefoot.foreign.logs.series import Line, Log, numbers

_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_MOST_CHARACTERS = 1 << 28  # over a million entries
_BETWEEN = re.compile(r"[\s,]*")


def add(log: Log, row: dict[str, float], time: float, line: Line) -> None:
    """It leaves NaN out of its mean, and so logs 0 for a stretch that had nothing else."""
    row = {name: value for name, value in row.items() if name != "train_loss"}  # of the whole run
    if row.get("loss") == 0 and not math.isfinite(row.get("grad_norm", math.nan)):
        row = row | {"loss": math.nan}
    log.add(row, time, line)


def is_state(head: str) -> bool:
    bare = head.lstrip().startswith("{") and '"global_step"' in head
    return bare or bool(_HISTORY.search(head))


def read_state(path: Path) -> Log:
    """Entry by entry, which gives each its line, and reads a file that was cut short."""
    text, log, decoder = _whole(path), Log("transformers"), json.JSONDecoder()
    if not (opening := _HISTORY.search(text)):
        raise InputError(f"{path} has no log_history. Give a Trainer's trainer_state.json.")
    end, counted, number = opening.end(), 0, 1
    while (gap := _BETWEEN.match(text, end)) and text[gap.end() : gap.end() + 1] == "{":
        number, counted = number + text.count("\n", counted, gap.end()), gap.end()
        try:
            entry, end = decoder.raw_decode(text, gap.end())
            shown = json.dumps(entry)
        except (ValueError, RecursionError) as error:
            if "}" not in text[gap.end() :]:
                break
            raise InputError(f"{path}:{number}: this entry is not JSON. Mend it.") from error
        row = numbers(entry)
        add(log, row, row.get("step", log.rows), Line(str(path), number, shown))
    return log


def _whole(path: Path) -> str:
    """With any bad bytes, which a path or a note in it may have, and which change no figure."""
    text = ""
    for piece in pieces(path):
        text += piece
        if len(text) > _MOST_CHARACTERS:
            raise too_large(path, f"{_MOST_CHARACTERS:,} characters")
    return text
