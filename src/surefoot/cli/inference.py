"""`eval` and `predict`."""

from __future__ import annotations

import re
import sys
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from surefoot.cli import options
from surefoot.errors import BadExample, InputError
from surefoot.events import ignore
from surefoot.report import formatting
from surefoot.utils import oom, streams
from surefoot.utils.files import to_json

if TYPE_CHECKING:
    from surefoot.inference.predictor import Model

_C1_CONTROL = re.compile(rb"\x7f|\xc2[\x80-\x9f]")  # JSON escapes only the C0 ones
_BROKEN_PIPE = 128 + 13  # the exit status for SIGPIPE

Set = Annotated[
    list[str] | None,
    options.set_option("Change a task option, data.columns, data.encoding or memory.limit."),
]
EvalSet = Annotated[
    list[str] | None,
    options.set_option(
        "Change a task option, data.columns, data.encoding, data.cache_*, memory.limit or "
        "guard.max_bad_fraction."
    ),
]


def evaluate(
    model: options.Saved,
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Labelled data: files, folders or globs.")
    ],
    task: options.ModelTask = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "fp32",
    beam: options.Beam = None,
    errors: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="List each wrong example in this file, as JSON Lines."),
    ] = None,
    assignments: EvalSet = None,
    as_json: options.Json = False,
) -> None:
    """Evaluate a model on labelled data."""
    from surefoot.commands.evaluate import evaluate
    from surefoot.remote import download
    from surefoot.report.terminal import Terminal
    from surefoot.tasks.model_folder import SavedModel

    overrides = _overrides(assignments, beam)
    with Terminal() as terminal:
        saved = SavedModel.find(download.model(model, terminal), task)
        result = evaluate(saved, data, overrides, device, dtype, terminal, errors)
    print(to_json(result) if as_json else formatting.evaluation(result))


def predict(
    model: options.Saved,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="INPUT",
            help="A file, folder or glob of text lines, records or audio. Default: standard input.",
        ),
    ] = None,
    task: options.ModelTask = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "fp32",
    beam: options.Beam = None,
    format: Annotated[
        Literal["json", "srt", "vtt"],
        typer.Option(metavar="NAME", help="json, or srt or vtt for one recording's subtitles."),
    ] = "json",
    assignments: Set = None,
) -> None:
    """Run a model, and print a line of JSON for each input, in order."""
    import orjson

    from surefoot.config.loader import split_settings
    from surefoot.config.schema import memory_limit
    from surefoot.inference.predictor import Model, input_files
    from surefoot.inference.scorer import memory_limit_for
    from surefoot.remote import download, urls
    from surefoot.run.remote import local_data
    from surefoot.tasks.base import device_for
    from surefoot.tasks.model_folder import SavedModel
    from surefoot.utils.tensors import pick_device

    overrides = _overrides(assignments, beam)
    chosen, settings = split_settings(
        overrides, "predict", "data.columns", "data.encoding", "memory.limit"
    )
    saved = SavedModel.find(download.model(model), task)
    if format != "json" and saved.task_config.name != "speech":
        raise InputError(f"--format {format} is for speech models. Leave it out.")
    saved = saved.with_options(chosen | ({} if format == "json" else {"timestamps": True}))
    local = Path(*local_data(saved.task_config, [source], ignore)) if source else None
    loaded, its_task, bad = Model(saved, device, dtype), saved.task_config.create(), 0
    read_inputs = its_task.build_data_format().read_inputs
    limit = memory_limit_for(pick_device(device_for(its_task, device)), memory_limit(settings))
    report = partial(print, file=sys.stderr)
    with input_files(its_task, local, settings, report, saved.columns) as files:
        batches = ((file, some) for file in files for some in read_inputs(file))
        if format != "json":
            every = (one for _, some in batches for _, one in some)
            _write_subtitles(loaded, list(islice(every, 2)), limit, format)
        for path, inputs in batches:
            lines, results = [], _predict(loaded, [one for _, one in inputs], limit)
            where = urls.origin(str(path))
            for (line, _), result in zip(inputs, results, strict=True):
                if isinstance(result, BadExample):
                    print(f"{where}:{line}: {result}", file=sys.stderr)
                    result = {"line": line, "code": result.code, "error": result.message}
                    bad += 1
                result = {"file": where, **result} if len(files) > 1 else result
                lines.append(orjson.dumps(result, default=str, option=orjson.OPT_APPEND_NEWLINE))
            _write(b"".join(lines))
    if bad:
        raise InputError(f'Bad inputs: {bad:,}. Each has a line with "error" in its place.')


def _write_subtitles(
    model: Model, inputs: list[Any], limit: int | None, format: Literal["srt", "vtt"]
) -> None:
    from surefoot.tasks.speech.text.subtitles import subtitles

    if len(inputs) != 1:
        raise InputError(f"--format {format} takes one recording. Run it once for each.")
    if isinstance(result := _predict(model, inputs, limit)[0], BadExample):
        raise InputError(result.message)
    _write(subtitles(result["words"], result["text"], format).encode())


def _write(lines: bytes) -> None:
    """Write JSON lines to standard output, with every control character escaped."""
    try:
        sys.stdout.buffer.write(_C1_CONTROL.sub(lambda found: b"\\u%04x" % found[0][-1], lines))
        sys.stdout.buffer.flush()
    except OSError as error:
        if not streams.reader_is_gone(sys.stdout, error):
            raise
        streams.discard(sys.stdout)
        raise typer.Exit(_BROKEN_PIPE) from None  # as any Unix filter does under `| head`


def _overrides(assignments: list[str] | None, beam: int | None) -> dict[str, Any]:
    from surefoot.config.loader import parse_assignments

    return parse_assignments(assignments or ()) | ({"options.beam": beam} if beam else {})


def _predict(
    model: Model, inputs: list[Any], limit: int | None
) -> list[dict[str, Any] | BadExample]:
    """Predict for `inputs`. After an error, bisect them, so that only a bad input fails."""
    try:
        with oom.capped_memory(limit):
            results = iter(model.predict([o for o in inputs if not isinstance(o, BadExample)]))
        return [one if isinstance(one, BadExample) else next(results) for one in inputs]
    except BadExample as error:
        problem = error
    except Exception as error:
        if not oom.is_oom(error):
            raise
        message = "It does not fit in memory alone. Split it, or raise memory.limit."
        problem = BadExample("too-large", message)
    if problem.code == "too-large":
        oom.free_memory()
    if len(inputs) == 1:
        return [problem]
    middle = len(inputs) // 2
    return _predict(model, inputs[:middle], limit) + _predict(model, inputs[middle:], limit)
