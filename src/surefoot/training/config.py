"""Reading settings: the defaults, then the file, then the flags."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from surefoot.data.text import check_decoded, open_text
from surefoot.errors import BadExample, InputError, did_you_mean
from surefoot.tasks.registry import FILE_OPTIONS
from surefoot.training.settings import Settings, flatten, nest

_FLAGS = {
    "train": "data.train",
    "dev": "data.dev",
    "model": "model.name",
    "workers": "parallel.workers",
    "init_from": "model.init_from",
}
_PATHS = ("out", "data.train", "data.dev", "data.cache_dir", "model.init_from")


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 1e-4 as a string and 2031-05-04 as a date, which nobody means here."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def read_settings(file: Path | None, overrides: Mapping[str, Any], **flags: object) -> Settings:
    """`overrides` has dotted keys, or sections. Paths in the file are relative to the file."""
    values, places = _read_file(file) if file else ({}, {})
    named = {_FLAGS.get(flag, flag): value for flag, value in flags.items() if value is not None}
    for key, value in (_dotted(overrides) | named).items():
        values[key] = _as_text(value)
        places.pop(key, None)
    if isinstance(name := values.get("model.name"), str) and _is_model_folder(name):
        values["model.name"] = os.path.abspath(name)  # one spelling, wherever the run is resumed
    if isinstance(source := values.get("model.init_from"), str):
        values["model.init_from"] = os.path.abspath(os.path.expanduser(source))
    known = Settings().flat()
    for key in values:
        if key in ("options.model", "options.dropout") or (
            key not in known and not key.startswith("options.")
        ):
            hint = did_you_mean(f"data.{key}" if key in ("train", "dev") else key, known)
            raise InputError(f"{places.get(key, '')}There is no setting {key}. {hint}")
    try:
        return Settings.model_validate(nest(values))
    except ValidationError as error:
        first = error.errors()[0]
        key = next(k for k in values if f"{'.'.join(map(str, first['loc']))}.".startswith(f"{k}."))
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "It should")
        raise InputError(f"{places.get(key, '')}{key} is {values[key]!r}. {reason}.") from None


def options_in(overrides: Mapping[str, Any], command: str, also: str = "") -> dict[str, Any]:
    """The task's options, for a command that takes no other settings but those that begin so."""
    starts = [also, "options."] if also else ["options."]
    for key in overrides:
        if not key.startswith(tuple(starts)):
            takes = " and ".join(f"{start}*" for start in starts)
            raise InputError(f"{command} has no use for {key}. It takes {takes}.")
    return {k.removeprefix("options."): v for k, v in overrides.items() if k.startswith("options.")}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read each `--set key=value`. Values are YAML."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write --set key=value.")
        try:
            values[key.strip()] = yaml.load(text, _Loader)
        except yaml.YAMLError:  # such as a glob that starts with *
            values[key.strip()] = text
    return values


def _read_file(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's values, and for each key the `file:line: ` to put before a message."""
    with open_text(file) as stream:
        text = stream.read()
    try:
        check_decoded(text)
        content, tree = yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except (BadExample, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"Not valid YAML: {error.problem}. Correct it." if mark else error  # type: ignore[union-attr]
        raise InputError(f"{file}:{mark.line + 1 if mark else 1}: {reason}") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{file}:1: A config is `key: value` lines. For data, use --train {file}")
    places: dict[str, str] = {}
    for name, value in tree.value if tree and content else ():
        inner = value.value if isinstance(value, yaml.MappingNode) else ()
        for key, node in [(name.value, name), *((f"{name.value}.{k.value}", k) for k, _ in inner)]:
            if key in places:
                raise InputError(
                    f"{file}:{node.start_mark.line + 1}: {key} is set twice. Keep one."
                )
            places[key] = f"{file}:{node.start_mark.line + 1}: "
    values = _dotted(content or {})
    for key in values.keys() & _PATHS:
        values[key] = _beside(file, values[key])
    if isinstance(name := values.get("model.name"), str) and _is_model_folder(_beside(file, name)):
        values["model.name"] = _beside(file, name)
    for key in values.keys() & FILE_OPTIONS:
        found = _beside(file, values[key])
        paths = found if isinstance(found, list) else [found]
        if all(isinstance(path, str) and glob.glob(path) for path in paths):
            values[key] = found
    return values, places


def _dotted(values: Mapping[Any, Any]) -> dict[str, Any]:
    sections = {key.partition(".")[0] for key in Settings().flat() if "." in key} | {"options"}
    flat = flatten({k: v for k, v in values.items() if v is not None or k not in sections})
    return {"model.name" if key == "model" else key: value for key, value in flat.items()}


def _beside(file: Path, value: object) -> Any:
    if isinstance(value, list):
        return [_beside(file, item) for item in value]
    return str(file.parent / os.path.expanduser(value)) if isinstance(value, str) else value


def _is_model_folder(path: str) -> bool:
    return os.path.exists(os.path.join(path, "config.json"))


def _as_text(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
