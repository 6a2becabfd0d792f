"""`eval` and `predict`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from surefoot.cli import options
from surefoot.errors import BadExample, InputError
from surefoot.files import to_json
from surefoot.report import words

if TYPE_CHECKING:
    from surefoot.training.predicting import Model


def evaluate(
    model: options.Saved,
    data: Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or globs.")],
    task: options.OwnTask = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "fp32",
    beam: options.Beam = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled data."""
    from surefoot.report.terminal import Terminal
    from surefoot.tasks.saved import SavedModel
    from surefoot.training import scoring

    overrides = _overrides(assignments, beam)
    with Terminal() as terminal:
        result = scoring.evaluate(
            SavedModel.find(model, task), data, overrides, device, dtype, terminal
        )
    print(to_json(result) if as_json else words.evaluation(result))


def predict(
    model: options.Saved,
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[INPUT]", help="Lines of text, records or audio. [default: stdin]"),
    ] = None,
    task: options.OwnTask = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "fp32",
    beam: options.Beam = None,
    assignments: options.Set = None,
) -> None:
    """Print a line of JSON for each input, in order."""
    import orjson

    from surefoot.data.stream import STDIN
    from surefoot.tasks.saved import SavedModel
    from surefoot.training.config import options_in
    from surefoot.training.predicting import Model

    chosen = options_in(_overrides(assignments, beam), "predict")
    saved = SavedModel.find(model, task).with_options(chosen)
    loaded, path, bad = (
        Model(saved, device, dtype),
        STDIN if source in (None, Path("-")) else source,
        0,
    )
    for inputs in saved.recipe.create().read_inputs(path):
        lines = []
        for (line, _), result in zip(
            inputs, _results(loaded, [one for _, one in inputs]), strict=True
        ):
            if isinstance(result, BadExample):
                print(f"{path}:{line}: {result}", file=sys.stderr)
                result, bad = {"line": line, "code": result.code, "error": result.message}, bad + 1
            lines.append(orjson.dumps(result, default=str, option=orjson.OPT_APPEND_NEWLINE))
        sys.stdout.buffer.write(b"".join(lines))
        sys.stdout.buffer.flush()
    if bad:
        raise InputError(f'Bad inputs: {bad:,}. Each has a line with "error" in its place.')


def _overrides(assignments: list[str] | None, beam: int | None) -> dict[str, Any]:
    from surefoot.training.config import parse_assignments

    return parse_assignments(assignments or ()) | ({"options.beam": beam} if beam else {})


def _results(model: Model, inputs: list[Any]) -> list[dict[str, Any] | BadExample]:
    """A bad input costs only its own result."""
    try:
        results = iter(model.predict([one for one in inputs if not isinstance(one, BadExample)]))
    except BadExample as problem:
        if len(inputs) == 1:
            return [problem]
        middle = len(inputs) // 2
        return _results(model, inputs[:middle]) + _results(model, inputs[middle:])
    return [one if isinstance(one, BadExample) else next(results) for one in inputs]
