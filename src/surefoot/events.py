"""The event stream. The log and the terminal are views of it; no view steers training."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from surefoot.files import to_json

Event = dict[str, Any]
Listener = Callable[[Event], None]


def event(kind: str, **fields: Any) -> Event:
    return {"kind": kind, "time": round(time.time(), 3), **fields}


def notice(code: str, message: str, **fields: Any) -> Event:
    """Something that Surefoot decided or did, and that the user should be told."""
    return event("notice", code=code, message=message, **fields)


def incident(code: str, message: str, **fields: Any) -> Event:
    """Something that went wrong, and what Surefoot did about it. The summary counts these."""
    return event("incident", code=code, message=message, **fields)


def describe(problem: dict[str, Any]) -> str:
    """A problem with a row, on one line."""
    place = f"{problem['file']}:{problem['line']}"
    name = "" if problem["id"] == place else f" ({problem['id']})"
    return f"{place}{name}: {problem['message']} [{problem['code']}]"


def ignore(_: Event) -> None:
    """The listener for callers that want none."""


class EventLog:
    """Appends events to a JSON Lines file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if path.exists():
            os.truncate(path, _end_of_last_line(path))  # a kill can leave half a line

    def write(self, entry: Event) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json(entry) + "\n")

    def incidents(self) -> dict[str, int]:
        """How many of each code the whole log holds."""
        with self._path.open("rb") as file:
            found = (json.loads(line) for line in file if line.startswith(b'{"kind": "incident"'))
            return dict(Counter(entry["code"] for entry in found))


def _end_of_last_line(path: Path) -> int:
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - 4096))
            if (newline := file.read(end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
    return 0
