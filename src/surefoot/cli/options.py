"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from surefoot import protocols


def set_option(help: str) -> Any:
    """Return the `--set` option, with help that says which settings the command takes."""
    return Option("--set", metavar="KEY=VALUE", help=f"{help} Repeatable.")


# A list, so that the extra paths from an unquoted glob after --train get a message of their own.
Config = Annotated[
    list[Path] | None,
    Argument(metavar="CONFIG.yaml", help="A file of settings. Flags override it."),
]
Task = Annotated[
    str | None,
    Option(
        "--task",
        metavar="TASK",
        help="tagging, seq2seq, speech, or module:factory for your own task. "
        "Default: that of --init-from, or else tagging.",
    ),
]
Train = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="Training data: a file, folder, quoted glob or URL. Repeatable."),
]
Dev = Annotated[
    list[str] | None,
    Option(
        metavar="PATH",
        help="Dev (validation) data. Repeatable. Default: a held-out part of the training data.",
    ),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A Hugging Face name, a folder or a preset: fast or accurate for tagging; "
        "tiny, small, base or lstm for seq2seq; tiny, small, medium or large for speech.",
    ),
]
Out = Annotated[
    str | None, Option(metavar="RUN", help="The run folder: a path or a URL. Default: runs/TASK.")
]
Workers = Annotated[
    int | None,
    Option(metavar="N", help="Training processes, or GPUs. Default: as many as the machine fits."),
]
InitFrom = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Fine-tune: start from the weights of this run, model or checkpoint, with a new "
        "optimizer.",
    ),
]
Fresh = Annotated[
    bool, Option("--fresh", help="Start over instead of resuming. The old run is moved aside.")
]
Set = Annotated[list[str] | None, set_option("Change a setting (see docs/settings.md).")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

Saved = Annotated[str, Argument(metavar="MODEL", help="A run or model folder: a path or a URL.")]
OwnTask = Annotated[
    str | None,
    Option("--task", metavar="TASK", help="module:factory, if the model is of your own task."),
]
ModelTask = Annotated[
    str | None,
    Option(
        "--task",
        metavar="TASK",
        help="module:factory if the model is of your own task, or seq2seq if MODEL is a "
        "Hugging Face name.",
    ),
]
Beam = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The beam size. 1 is greedy search. Default: the model's own."),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    Option(metavar="NAME", help="Where the model runs: auto, cpu or cuda."),
]
Dtype = Annotated[
    protocols.Dtype, Option(metavar="TYPE", help="The precision to compute in: fp32, bf16 or fp16.")
]
