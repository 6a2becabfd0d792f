"""`export`: check that a model suits a format, choose the writer, and publish the new folder."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from surefoot.errors import InputError, did_you_mean, require
from surefoot.exports import ExportDtype, Format, wheel
from surefoot.exports.result import ExportResult
from surefoot.tasks import lora
from surefoot.tasks.base import refuse_serving_export
from surefoot.tasks.lora import base_model
from surefoot.tasks.model_folder import (
    METADATA_FILE,
    SavedModel,
    derived_from,
    find_damage,
    read_metadata,
    write_metadata,
)
from surefoot.tasks.registry import trusted
from surefoot.utils.files import (
    atomic_create,
    delete,
    is_inside,
    no_more_readable_than,
    read_json,
    size_of,
    write_json,
    writing_tensors,
)
from surefoot.utils.run_paths import MODEL

_TRIES = 3
_ONNX = {"onnx": "onnx", "onnxscript": "onnx", "onnxruntime": "onnx"}


class _Target(NamedTuple):
    """What a format other than safetensors accepts and needs."""

    tasks: tuple[str, ...]
    libraries: dict[str, str]
    """Each required library, with the extra that installs it."""
    dtypes: tuple[str, ...] = ("fp32",)
    options: tuple[str, ...] = ()
    """The task's options that shape the export, and so may be set for it."""


_TARGETS = {
    "onnx": _Target(("tagging", "speech"), _ONNX),
    "spacy": _Target(("tagging",), {"spacy": "spacy", **_ONNX}),
    "ctranslate2": _Target(("seq2seq",), {"ctranslate2": "ctranslate2"}, ("fp32", "int8")),
    "sherpa-onnx": _Target(
        ("speech",),
        dict.fromkeys(["sherpa_onnx", *_ONNX], "sherpa-onnx"),
        ("fp32", "int8"),
        ("head", "chunk_ms", "left_context_ms", "max_symbols_per_frame"),
    ),
}


def export(
    path: Path, out: Path, format: str, dtype: str, task: str | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Export the model at `path` to the new folder `out`, atomically. Return a summary.

    `task` permits the code of a user's task, which is needed only to merge LoRA's adapters.
    """
    for name, value, choices in (
        ("format", format, get_args(Format)),
        ("dtype", dtype, get_args(ExportDtype)),
    ):
        if value not in choices:
            raise InputError(f"{name} is {value!r}. {did_you_mean(str(value), choices)}")
    folder, about = _find(path)
    _refuse_mismatch(path, about, format, dtype)
    _refuse_options(options, format)
    if out.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{out} is inside the model's own folder. Name another with --out.")
    private = no_more_readable_than([folder / METADATA_FILE, lora.weights_file(folder)], out)
    with private, atomic_create(out) as draft, _snapshot(folder, draft, task) as source:
        about = _find(source)[1] if source != folder else about
        if format == "safetensors":
            written = _convert(source, about, dtype, draft, path)
        else:
            written = _write(source, about["task"], format, dtype, draft, options)
        step = (about.get("best") or about.get("exported") or {}).get("step")
        exported = {"format": format, "dtype": dtype, "step": step}
        origin = {key: about[key] for key in ("columns", "training", "derived") if key in about}
        how = f"It was exported as {format} in {dtype}{f', from step {step:,}' if step else ''}."
        write_metadata(draft, derived_from(written.about | origin, how) | {"exported": exported})
    found = {"difference": written.difference, "notes": written.notes}
    return {"out": str(out), "task": about["task"], **exported, "bytes": size_of(out), **found}


def _find(path: Path) -> tuple[Path, dict[str, Any]]:
    """Return a model's folder and metadata, without importing its task's code."""
    for folder in path, path / MODEL:
        if (folder / METADATA_FILE).exists():
            return folder, read_metadata(folder)
    saved = SavedModel.find(path)
    about = {"task": saved.task_config.name, "arguments": dict(saved.task_config.arguments)}
    return saved.folder, about | {"spec": saved.spec}


def _refuse_mismatch(path: Path, about: dict[str, Any], format: str, dtype: str) -> None:
    """Refuse a task or dtype that the format does not take, or a missing library."""
    refuse_serving_export(path, about["spec"])
    if not (target := _TARGETS.get(format)):
        if dtype == "int8":
            takers = " or ".join(name for name, one in _TARGETS.items() if dtype in one.dtypes)
            raise InputError(f"The format {format} takes no --dtype int8. Use --format {takers}.")
        return
    if (task := about["task"]) not in target.tasks:
        others = ["safetensors", *(name for name, one in _TARGETS.items() if task in one.tasks)]
        raise InputError(
            f"The format {format} is for {' and '.join(target.tasks)}, and the task of {path} "
            f"is {task}. Use --format {' or '.join(others)}."
        )
    if dtype not in target.dtypes:
        choices = " or ".join(target.dtypes)
        raise InputError(f"The format {format} takes no --dtype {dtype}. Use {choices}.")
    for library, extra in target.libraries.items():
        require(library, extra, f"The format {format}")


def _refuse_options(options: Mapping[str, Any], format: str) -> None:
    taken = _TARGETS[format].options if format in _TARGETS else ()
    for name in sorted(options.keys() - taken):
        hint = did_you_mean(name, taken) if taken else "Leave it out."
        raise InputError(f"The format {format} takes no options.{name}. {hint}")


@contextmanager
def _snapshot(folder: Path, draft: Path, task: str | None) -> Iterator[Path]:
    """Yield an intact copy of a model folder, which a running job may replace at any moment.

    LoRA's adapters are merged in the copy.
    """
    if not (folder / METADATA_FILE).exists():
        yield folder
        return
    copy = draft.with_name(f"{draft.name}-source")
    try:
        for _ in range(_TRIES):
            delete(copy)
            copy.mkdir()
            for name in [METADATA_FILE, *read_metadata(folder).get("files", ())]:
                _copy(folder, copy, name)
            if not (damage := next(find_damage(copy), None)):
                if lora.KEY in read_metadata(copy)["spec"]:
                    _merge_adapters(folder, copy, task)
                yield copy
                return
        raise InputError(f"{folder} is damaged: {damage}. Restore it from a copy.")
    finally:
        delete(copy)


def _merge_adapters(folder: Path, copy: Path, task: str | None) -> None:
    """Replace the `copy` of a LoRA model's folder by a whole model."""
    about = read_metadata(copy)
    write_json(copy / METADATA_FILE, base_model.for_copy(about, folder, copy))
    saved = SavedModel.find(copy, trusted(about["task"], task, folder))
    model, spec = saved.load(), {key: one for key, one in saved.spec.items() if key != lora.KEY}
    # Training may have set what a newly built model lacks, such as the languages to decode in.
    configs = {file.name: file.read_bytes() for file in copy.iterdir() if _is_config(file)}
    delete(copy)
    replace(saved, spec=spec).write(model, None)
    for name, content in configs.items():
        (copy / name).write_bytes(content)
    merged = read_metadata(copy) | {"best": about["best"]}
    how = "Its LoRA adapters were merged into the base model."
    write_metadata(copy, merged | {"derived": [*about.get("derived", ()), how]})


def _is_config(file: Path) -> bool:
    return file.suffix == ".json" and file.name not in (METADATA_FILE, lora.ADAPTER_CONFIG)


def _copy(folder: Path, copy: Path, name: str) -> None:
    """Copy one file if it exists. The checksums report a missing one."""
    if is_inside(name) and (folder / name).is_file():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, copy / name)


def _convert(
    source: Path, about: dict[str, Any], dtype: str, draft: Path, given: Path
) -> ExportResult:
    """Write the weights as safetensors in `dtype`. `given` is the path that the user named."""
    from surefoot.weights import average_and_convert

    if not (source / METADATA_FILE).exists():  # no checksums yet, so check that it loads
        SavedModel.find(source).load()
    notes = average_and_convert.convert(source, dtype, draft)["notes"]
    if dtype == "fp16" and about["spec"].get("fp16_factors") and not _is_repaired(source):
        notes.append(
            "This model overflows where another library runs it entirely in fp16. For that, export "
            f"a repaired copy: surefoot fp16 repair {shlex.quote(str(given))} --out DIR"
        )
    return ExportResult({key: about[key] for key in ("task", "arguments", "spec")}, notes)


def _is_repaired(source: Path) -> bool:
    return "fp16_repair" in read_json(source / "config.json")


def _write(
    source: Path, task: str, format: str, dtype: str, draft: Path, options: Mapping[str, Any]
) -> ExportResult:
    write = _writer_for(format, task, dtype)
    saved = SavedModel.find(source)
    saved = saved.with_options(options) if options else saved
    draft.mkdir()
    with writing_tensors(draft):
        written = write(saved, draft)
    if "onnx" in written.about["spec"]:
        wheel.write(draft, written.requirements)
    return written


def _writer_for(format: str, task: str, dtype: str) -> Callable[[SavedModel, Path], ExportResult]:
    """Return the function that writes this format. Each imports heavy, optional libraries."""
    if format == "ctranslate2":
        from surefoot.exports import ctranslate2

        return partial(ctranslate2.write, int8=dtype == "int8")
    if format == "sherpa-onnx":
        from surefoot.exports import sherpa

        return partial(sherpa.write, int8=dtype == "int8")
    if format == "spacy":
        from surefoot.exports import spacy_pipeline

        return spacy_pipeline.write
    if task == "speech":
        from surefoot.exports import onnx_speech

        return onnx_speech.write
    from surefoot.exports import onnx_tagging

    return onnx_tagging.write
