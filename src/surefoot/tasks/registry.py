"""Creating a task from the name in `--task`, and deciding which task code is trusted."""

import importlib.util
import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pydantic import ValidationError, validate_call

from surefoot.data.cache import default_folder, entry_name
from surefoot.errors import InputError, did_you_mean
from surefoot.tasks.base import Spec, Task
from surefoot.tasks.data_format import DataFormat
from surefoot.tasks.mixins import HasVocabulary

BUILT_IN = {
    "tagging": "surefoot.tasks.tagging.task:Tagging",
    "seq2seq": "surefoot.tasks.seq2seq.task:Seq2Seq",
    "speech": "surefoot.tasks.speech.task:Speech",
}
FILE_OPTIONS = (
    "options.vocab",
    "options.units",
    "options.noise",
    "options.audio_root",
    "options.vectors",
    "options.teacher",
    "options.unlabelled",
)
"""The options of the built-in tasks that may name files."""
_PERMISSIONS = ("run_commands",)
_SETTING_OF = {"model": "model.name", "dropout": "model.dropout"}


@dataclass(frozen=True)
class TaskConfig:
    """A task's name and arguments. This is what is stored, and sent to other processes."""

    name: str
    arguments: Mapping[str, Any]

    @classmethod
    def stored(cls, name: str, arguments: Mapping[str, Any]) -> "TaskConfig":
        """Make one from a file, without the permissions that the file's author gave the task."""
        return cls(name, {key: one for key, one in arguments.items() if key not in _PERMISSIONS})

    def create(self) -> Task:
        """Return the task. It is created once in each process."""
        return _create(self.name, json.dumps(dict(self.arguments), sort_keys=True))

    def settings(self) -> set[str]:
        """Return the names of the settings that the task takes."""
        return set(map(_setting, inspect.signature(_factory(self.name)).parameters))

    def may_change_on_resume(self) -> set[str]:
        """Return the task's own settings that a resumed run may change."""
        return set(map(_setting, self.create().may_change_on_resume))

    def defaults(self) -> dict[str, Any]:
        """Return the scalar defaults of the task's arguments, as settings."""
        parameters = inspect.signature(_factory(self.name)).parameters.values()
        plain = (p for p in parameters if type(p.default) in (bool, int, float, str))
        return {_setting(parameter.name): parameter.default for parameter in plain}


@dataclass(frozen=True)
class ReaderFactory:
    """A picklable way to make the data format that a run or a model reads its files with."""

    task_config: TaskConfig
    vocabulary: Spec | None
    model: Path | None
    scoring: bool = False
    """Whether the files are a dev or test set, from which no row is filtered."""

    def __call__(self) -> DataFormat:
        task = self.task_config.create()
        reader = task.build_data_format()
        if isinstance(task, HasVocabulary) and self.vocabulary is not None:
            reader = reader.with_vocabulary(self.vocabulary, self.model)
        return reader.for_scoring() if self.scoring else reader


def remember(name: str) -> None:
    """Record that this user has trained with the task, and where its code was."""
    if name not in BUILT_IN:
        with suppress(OSError):  # without this record, opening its models takes --task
            _trust_file(name).parent.mkdir(parents=True, exist_ok=True)
            with _trust_file(name).open("ab") as file:
                file.write(b"" if _is_trusted(name) else _source_of(name) + b"\n")


def trusted(stored: str, given: str | None, path: Path) -> str:
    """Return the task to open `path` with. A stored name alone never causes an import."""
    if given or stored in BUILT_IN or _is_trusted(stored):
        return given or stored
    raise InputError(
        f"{path} needs the code of its task, and opening a model never runs code "
        f"unasked. If you trust it, add --task {shlex.quote(stored)}"
    )


def _trust_file(name: str) -> Path:
    return default_folder() / "tasks" / entry_name(name)


def _is_trusted(name: str) -> bool:
    file = _trust_file(name)
    return file.exists() and _source_of(name) in file.read_bytes().splitlines()


def _source_of(name: str) -> bytes:
    """Return where the task's top package would be imported from, without importing it."""
    top = _top_package(name)
    spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [os.getcwd()])
    paths = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    return os.fsencode(os.pathsep.join(map(os.path.realpath, paths or ())))


def _top_package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


@cache
def _create(name: str, encoded: str) -> Task:
    """Import the task's factory, and call it with the JSON `encoded` arguments, validated."""
    factory, arguments = _factory(name), json.loads(encoded)
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in sorted(arguments.keys() - parameters.keys()):
            hint = did_you_mean(_setting(key), map(_setting, parameters))
            raise InputError(f"The task {name} has no setting {_setting(key)}. {hint}")
    for key, parameter in parameters.items():
        named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if named and parameter.default is parameter.empty and key not in arguments:
            raise InputError(f"The task {name} needs a value: --set {_setting(key)}=...")
    checked = validate_call(config={"arbitrary_types_allowed": True})
    try:
        if arguments and isinstance(factory, type):
            task: Any = object.__new__(factory)
            checked(task.__init__)(**arguments)
        else:
            task = checked(factory)(**arguments) if arguments else factory()
    except ValidationError as error:
        first = error.errors()[0]
        key = _setting(str(first["loc"][0]))
        given = first["input"] if isinstance(first["input"], list) else [first["input"]]
        is_word = first["type"] == "string_type" and bool in map(type, given)
        hint = " YAML reads yes, no, on and off as booleans, so put the word in quotes." * is_word
        raise InputError(f"{key} is {first['input']!r}. {first['msg']}.{hint}") from None
    if not isinstance(task, Task):
        raise InputError(
            f"{name} returned a {type(task).__name__}. It must return a surefoot.Task."
        )
    return task


def _factory(name: str) -> Callable[..., object]:
    """Import the class or function that a task's name stands for."""
    module_name, _, attribute = BUILT_IN.get(name, name).partition(":")
    if attribute and module_name.endswith(".py"):
        hint = f"Did you mean {Path(module_name).stem}:{attribute}, run from the file's folder?"
        raise InputError(f"A task is named by its module, not its file. {hint}")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        hint = did_you_mean(name, BUILT_IN)
        raise InputError(f"There is no task {name!r}. {hint} For your own, use module:factory.")
    if module_name == "__main__":
        raise InputError("Workers cannot import __main__. Move the task to a module of its own.")
    # The working folder is a last resort: on the path, it could supply a library's optional import.
    if not importlib.util.find_spec(_top_package(module_name)) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import the task {name}: {error}. Run from its folder, or set PYTHONPATH."
        ) from None
    factory: object = getattr(module, attribute, None)
    if not callable(factory):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{module_name} has no {attribute}. {did_you_mean(attribute, names)}")
    if inspect.isabstract(factory):
        missing = ", ".join(sorted(vars(factory)["__abstractmethods__"]))
        raise InputError(f"The task {name} lacks these methods: {missing}. Add them.")
    return factory


def _setting(argument: str) -> str:
    return _SETTING_OF.get(argument, f"options.{argument}")
