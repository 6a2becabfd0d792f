"""`export`."""

import shlex
from typing import Annotated

from typer import Argument, Option

from surefoot.cli import options
from surefoot.exports import ExportDtype, Format
from surefoot.utils.files import to_json
from surefoot.utils.units import format_size

_INSTALL = "To serve it: pip install -r {out}/requirements.txt {out}/*.whl"
_NEXT = {
    "onnx": _INSTALL,
    "spacy": _INSTALL,
    "sherpa-onnx": "To serve it: give the files in {out} to sherpa-onnx",
    "ctranslate2": "To serve it: load {out} with ctranslate2.Translator, and see its decoding.json",
}


def export(
    run: Annotated[
        str, Argument(metavar="RUN", help="A run folder, even during training, or a model folder.")
    ],
    out: Annotated[str, Option(metavar="DIR", help="The folder to create: a path or a URL.")],
    format: Annotated[
        Format,
        Option(
            metavar="NAME", help="The format: safetensors, onnx, spacy, ctranslate2 or sherpa-onnx."
        ),
    ] = "safetensors",
    dtype: Annotated[
        ExportDtype,
        Option(
            metavar="TYPE",
            help="The precision: fp32; bf16 or fp16 for safetensors; "
            "int8 for ctranslate2 and sherpa-onnx.",
        ),
    ] = "fp32",
    task: options.OwnTask = None,
    assignments: Annotated[
        list[str] | None, options.set_option("Change a task option, for sherpa-onnx.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Export a run's best model, for serving or for other tools."""
    from surefoot import api
    from surefoot.config.loader import options_in, parse_assignments
    from surefoot.remote.urls import url_in

    chosen = options_in(parse_assignments(assignments or ()), "export")
    result = api.export(run, out, format=format, dtype=dtype, task=task, options=chosen)
    step = "" if result["step"] is None else f" of step {result['step']:,}"
    lines = [f"Wrote {out}: the model{step} as {format}, {format_size(result['bytes'])}."]
    if format in _NEXT:
        lines += ["Download it to a folder, here called DIR."] if url_in(out) else []
        lines += [_NEXT[format].format(out="DIR" if url_in(out) else shlex.quote(out))]
    print(to_json(result) if as_json else "\n".join([*result["notes"], *lines]))
