"""Deciding whether a command may resume the run in its folder, and from which step."""

import itertools
import json
import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from surefoot.config.loader import parse_assignments
from surefoot.config.schema import Settings, flatten
from surefoot.data.cache import Cache
from surefoot.errors import InputError
from surefoot.run.datasets import UNLABELLED, Datasets
from surefoot.run.folder import STEERABLE, RunFolder
from surefoot.run.job import Job, make_job
from surefoot.run.warm_start import earlier_model, inherited
from surefoot.tasks import huggingface
from surefoot.tasks.lora import base_model
from surefoot.tasks.mixins import HasVocabulary
from surefoot.tasks.model_folder import find_damage, read_metadata
from surefoot.tasks.registry import ReaderFactory

_GIVEN_AS_FLAGS = ("task", "out", "model.init_from", "data.train", "data.dev")
_OPTIONAL = ("options.", "model.lora", "model.freeze")  # a record may lack them


def read_datasets(folder: RunFolder, given: Settings, cache: Cache, fresh: bool) -> Datasets:
    """Read the data with the vocabulary of the run that is resumed, or with a new one."""
    folder.check_apart_from([*given.data.train, *given.data.dev])
    _refuse_predict_options(given)
    record = None
    with suppress(InputError):  # `resolve_job` says what is wrong with the folder
        record = None if fresh else folder.record()

    def make_reader(train: list[Path]) -> ReaderFactory:
        if record:
            model = folder.model if folder.model.exists() else _base_with(given, record)
            return ReaderFactory(given.task_config, record.get("vocabulary"), model)
        earlier = earlier_model(given)
        earlier_vocabulary = earlier.spec.get("vocabulary") if earlier else None
        task, vocabulary = given.task_config.create(), None
        if isinstance(task, HasVocabulary):
            vocabulary = task.build_vocabulary(train, earlier_vocabulary)
        return ReaderFactory(given.task_config, vocabulary, earlier.folder if earlier else None)

    return Datasets.of_run(given, cache, make_reader, record["data"] if record else None)


def _refuse_predict_options(given: Settings) -> None:
    defaults = given.task_config.defaults()
    for name in given.task_config.create().only_for_predict:
        if name in given.options and given.options[name] != defaults.get(f"options.{name}"):
            raise InputError(f"options.{name} is not for training. Give it to `predict` instead.")


def _base_with(given: Settings, record: dict[str, Any]) -> Path | None:
    """Return the folder of a LoRA run's base, which may have moved, if it has the run's tokens."""
    vocabulary = record.get("vocabulary") or {}
    if not given.model.lora or not vocabulary.get("checksums") or vocabulary.get("added"):
        return None
    names = base_model.existing([given.model.name] if given.model.name else [])
    same = (n for n in names if huggingface.tokenizer_checksums(n) == vocabulary["checksums"])
    return next(map(Path, same), None)


def resolve_job(
    folder: RunFolder, given: Settings, inputs: Datasets, cache: Cache, fresh: bool
) -> tuple[Job, dict[int, str]]:
    """Return the job, and the problem of each corrupt checkpoint after its start. Write nothing."""
    record = None if fresh else folder.record()
    if record is None:
        return make_job(given, inputs, cache, inherited(given)), {}
    job = make_job(given, inputs, cache, _kept(record, given))
    _refuse_changes(record, given, job.settings, inputs, folder.path)
    job = replace(job, began_with=_began_with(record, job.settings))
    try:
        step, damaged = folder.store.newest_intact("start over with --fresh")
    except InputError:
        if not (found := _newest_weights(folder)):
            raise
        job = replace(job, resume_from=found[0], weights_from=found[1])
        faults = {saved.step: next(saved.faults(), "") for saved in folder.store.saved()}
        return job, {step: fault for step, fault in faults.items() if fault}
    return replace(job, resume_from=step), damaged


def refuse_steering_of_finished(folder: RunFolder, job: Job) -> None:
    """Raise `InputError` if settings have changed for a run that has no step left to use them."""
    before, now = job.began_with | (folder.record() or {}).get("steered", {}), job.settings.flat()
    if keys := [key for key, value in before.items() if value != now.get(key)]:
        raise InputError(
            f"{folder.path} is finished, so a new {' or '.join(keys)} would have no effect. Raise "
            "its budget to train further, give another --out, or start over with --fresh."
        )


def _steerable(settings: Settings) -> set[str]:
    """Return the settings of the optimizer and the task that a resume may change."""
    return STEERABLE | settings.task_config.may_change_on_resume()


def _began_with(record: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the first value of each setting that is, or ever was, not as the run began."""
    defaults = Settings().flat() | settings.task_config.defaults()  # for one newer than the run
    first, now = defaults | record["settings"], settings.flat()
    return {
        key: first.get(key)
        for key in sorted(_steerable(settings))
        if key in record.get("steered", ()) or now.get(key) != first.get(key)
    }


def _kept(record: dict[str, Any], given: Settings) -> dict[str, Any]:
    """Return the recorded values that stand in for defaults.

    A fixed setting that the user chose must be given again. One that may change keeps its value
    until it is given another, or null for the default.
    """
    free, named = _steerable(given), flatten(given.model_dump(exclude_unset=True))
    free |= {"model.name"} if record["settings"].get("model.lora") else set()
    was_chosen = {*record["chosen"], *record.get("steered", {})}
    older = {"optim.beta2": Settings().optim.beta2}  # what a run from before the setting had
    return {
        key: value
        for key, value in (older | record["settings"] | record.get("steered", {})).items()
        if key not in was_chosen or (key in free and key not in named and value is not None)
    }


def _newest_weights(folder: RunFolder) -> tuple[int, Path] | None:
    """Return the step and path of the newest weights that match their checksums."""
    found = [(saved.step, saved.path)] if (saved := folder.store.newest_weights()) else []
    if not any(find_damage(folder.model)) and (best := read_metadata(folder.model).get("best")):
        found.append((best["step"], folder.model))
    return max(found, key=lambda one: one[0], default=None)


def _refuse_changes(
    record: dict[str, Any], given: Settings, settings: Settings, inputs: Datasets, folder: Path
) -> None:
    """Raise `InputError` if a fixed setting or the data differs from the run's record."""
    before, now, chosen = record["settings"], settings.flat(), given.chosen()
    if (source := before.get("model.init_from")) and not os.path.exists(source):  # it has moved
        now["model.init_from"] = source
    source, named = (str(one.get("options.vectors")) for one in (before, now))
    if (
        os.path.isabs(source)
        and not os.path.exists(source)
        and Path(named).name == Path(source).name
    ):
        now["options.vectors"] = source  # `model/` has a copy
    free = _steerable(given)
    if before.get("model.lora"):  # its base may have moved, and is compared by content
        free.add("model.name")
    changes = [
        f"{key} was {_shown(before.get(key))} and is now {_shown(now.get(key))}"
        for key in sorted(before.keys() | {key for key in chosen if key.startswith(_OPTIONAL)})
        if before.get(key) != now.get(key) and key not in free
    ]
    names = {
        "train": "data.train",
        "dev": "data.dev",
        UNLABELLED: "options.unlabelled or its teacher",
    }
    for split, name in names.items():
        if difference := inputs.difference(split, record["data"].get(split, [])):
            changes.append(f"{name} is not what the run began with ({difference})")
    if not changes:
        return
    hint = "Undo the change, give another --out, or start over with --fresh."
    if all(before.get(key) == now.get(key) for key in ("task", "model.name")):  # the weights fit
        command = _warm_start_command(record, given, folder)
        hint += f" To keep the change and start a new run from this run's best model:\n  {command}"
    raise InputError(f"Cannot resume {folder}: {'; '.join(changes)}. {hint}")


def _warm_start_command(record: dict[str, Any], given: Settings, folder: Path) -> str:
    """Return the command that trains with the `given` settings from the weights in `folder`."""
    run = folder if folder.name not in ("", "..") else folder.resolve()
    out = next(p for n in itertools.count(2) if not os.path.lexists(p := f"{run}-{n}"))
    words = ["surefoot", "train", "--task", given.task, "--init-from", str(run), "--out", out]
    words += [word for path in given.data.train for word in ("--train", path)]
    words += [word for path in given.data.dev for word in ("--dev", path)]
    # A run's own config.yaml spells out every default, and the command need not.
    defaults = {k: v for k, v in Settings().flat().items() if k not in record["settings"]}
    defaults |= {k: v for k, v in record["settings"].items() if k not in record["chosen"]}
    if given.model.lora:  # the earlier model decides the base
        defaults["model.name"] = given.model.name
    for key, value in given.chosen().items():
        if key not in _GIVEN_AS_FLAGS and (key not in defaults or defaults[key] != value):
            words += ["--set", _assignment(key, value)]
    return shlex.join(words)


def _assignment(key: str, value: object) -> str:
    """Return `key=value` for `--set`, with a string in quotes only where it needs them."""
    with suppress(InputError):
        if isinstance(value, str) and parse_assignments([f"{key}={value}"]) == {key: value}:
            return f"{key}={value}"
    return f"{key}={json.dumps(value)}"


def _shown(value: object) -> str:
    """Return a value as JSON, with 32 for 32.0."""
    return json.dumps(value).removesuffix(".0")
