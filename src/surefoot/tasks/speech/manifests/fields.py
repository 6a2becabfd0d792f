"""What all formats share: checked values, and where a relative path leads."""

import os
import re
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from surefoot.data.records import Record
from surefoot.data.sources import spelled
from surefoot.errors import BadExample
from surefoot.tasks.speech.clips import Clip, words_of


class Places:
    """The folders that a manifest's paths may be relative to, in the order that they are tried."""

    def __init__(self, folder: Path, root: str | None) -> None:
        folder = folder.resolve()
        own = [str(folder), "", *map(str, folder.parents)]  # "" is the working folder
        self._folders = [root, *own] if root else own

    def file(self, *spellings: str) -> Clip:
        """The whole of the first that exists. Its absence is for `audio.read` to report."""
        names = [os.path.expanduser(name) for name in spellings]
        names += [name.replace("\\", "/") for name in names if "\\" in name]
        tried = list(dict.fromkeys(os.path.join(f, n) for f in self._folders for n in names))
        if found := next(filter(os.path.exists, chain(tried, map(spelled, tried))), None):
            return Clip(os.path.realpath(found) if ".." in found else os.path.abspath(found))
        return Clip(os.path.abspath(tried[0]), elsewhere=tuple(tried[1:]))

    def command(self, command: str) -> Clip:
        """It runs in the first folder that holds a file that it names, else in the working one."""
        words = [w for w in words_of(command) if not os.path.isabs(w)]
        words = [word for word in words if "/" in word or "." in word]
        holding = (f for f in self._folders if any(os.path.isfile(Path(f, w)) for w in words))
        return Clip(command, command=True, folder=os.path.abspath(next(holding, "")))


def named(problem: BadExample, name: object) -> BadExample:
    problem.id = None if name is None else str(name)
    return problem


def utterance(name: object, row: Mapping[str, Any], field: str, clip: Clip) -> Record:
    if not isinstance(text := row.get(field), str | None):
        raise BadExample("wrong-type", f'"{field}" must be a string, not {text!r:.60}.')
    return {"id": None if name in (None, "") else str(name), "text": text, "clip": clip}


def path_in(row: Mapping[str, Any], field: str) -> str:
    if (path := row.get(field)) is None:
        has = ", ".join(name for name in row if row[name] is not None) or "nothing"
        raise BadExample("missing-field", f'It has no "{field}", but {has:.200}. Add the path.')
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise BadExample("wrong-type", f'"{field}" must be the path of a file, not {path!r:.60}.')
    if re.match(r"\w+://", path):
        raise unsupported(f"{path:.200} is a URL. Download the audio, and name the file.")
    return path.strip()


def unsupported(message: str) -> BadExample:
    return BadExample("unsupported-audio", message)
