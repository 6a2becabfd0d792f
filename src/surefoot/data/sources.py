"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from surefoot.errors import InputError

_NOT_DATA = ("readme", "license", "licence")
_OURS = ("run.json", "surefoot.json")  # these mark a run or a model, kept among the data


def suffix(path: Path) -> str:
    """The ending that tells a file's format: `.jsonl` for `a.jsonl` and for `A.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def spelled(path: str) -> str:
    """As the disk has it. An accent is one character or two, and macOS changes which."""
    if path.isascii() or os.path.exists(path):
        return path
    found = ""
    for part in Path(path).parts:
        names = [part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))]
        forms = [os.path.join(found, name) for name in names]
        found = next(filter(os.path.exists, forms), forms[0])
    return found


def matches(pattern: str) -> list[str]:
    """What a path or a glob names. A start that exists as it is, such as `[old]/`, is no glob."""
    pattern = spelled(os.path.expanduser(pattern))
    if os.path.exists(pattern):
        return [pattern]
    if not set(pattern) & set("*?[") or "\0" in pattern:
        return []
    path = Path(pattern)
    folder = next(filter(os.path.isdir, path.parents), Path())
    rest = str(path.relative_to(folder)) + os.sep * pattern.endswith(("/", os.sep))
    forms = {rest, *(unicodedata.normalize(form, rest) for form in ("NFC", "NFD"))}
    found = {name for form in forms for name in glob.glob(form, root_dir=folder, recursive=True)}
    return [str(path) for path in sorted((folder / name for name in found), key=Path.as_posix)]


def expand(patterns: Iterable[str], suffixes: tuple[str, ...]) -> list[Path]:
    """List each file once, in an order that is the same on every machine.

    A folder stands for the files below it that end in one of `suffixes`.
    """
    files: dict[Path, Path] = {}
    for pattern in patterns:
        if not (found := matches(pattern)):
            raise InputError(f"{pattern}: no such file or folder. Check the path.")
        for match in map(Path, found):
            for file in _files_in(match, suffixes) if match.is_dir() else [match]:
                if not file.is_file():
                    raise InputError(f"{file} is not a regular file. Save its content to one.")
                files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    ours = {marker.parent for name in _OURS for marker in folder.rglob(name)}
    files = [
        path
        for path in folder.rglob("*")
        if suffix(path) in suffixes
        and not path.is_dir()
        and ours.isdisjoint(path.parents)
        and not path.name.lower().startswith(_NOT_DATA)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not files:
        raise InputError(
            f"{folder} holds no file that ends in {', '.join(suffixes)} (or that and .gz). "
            "Name the files themselves, or use a glob."
        )
    return sorted(files, key=lambda path: path.parts)  # Windows compares paths without case
