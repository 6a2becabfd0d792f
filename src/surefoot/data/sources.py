"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from surefoot.errors import InputError

_NOT_DATA = ("readme", "license", "licence")
_OURS = ("run.json", "surefoot.json")  # these mark a run or a model, kept among the data


def suffix(path: Path) -> str:
    """The ending that tells a file's format: `.jsonl` for `a.jsonl` and for `A.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def expand(patterns: Iterable[str], suffixes: tuple[str, ...]) -> list[Path]:
    """List each file once, in an order that is the same on every machine.

    A folder stands for the files below it that end in one of `suffixes`.
    """
    files: dict[Path, Path] = {}
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise InputError(f"{pattern}: no such file or folder. Check the path.")
        for match in map(Path, sorted(matches)):
            for file in _files_in(match, suffixes) if match.is_dir() else [match]:
                if not file.is_file():
                    raise InputError(f"{file} is not a regular file. Save its content to one.")
                files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    ours = {marker.parent for name in _OURS for marker in folder.rglob(name)}
    files = sorted(
        path
        for path in folder.rglob("*")
        if suffix(path) in suffixes
        and not path.is_dir()
        and ours.isdisjoint(path.parents)
        and not path.name.lower().startswith(_NOT_DATA)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    if not files:
        raise InputError(
            f"{folder} holds no file that ends in {', '.join(suffixes)} (or that and .gz). "
            "Name the files themselves, or use a glob."
        )
    return files
