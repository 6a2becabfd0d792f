"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from surefoot import protocols

# A list, so that files which the shell has spread out after --train get a message of their own.
Config = Annotated[list[Path] | None, Argument(metavar="CONFIG.yaml", help="One file of settings.")]
Task = Annotated[
    str | None,
    Option(help="tagging, seq2seq, speech, or module:factory for your own. [default: tagging]"),
]
Train = Annotated[
    list[str] | None, Option(metavar="PATH", help="A file, folder or quoted glob. Repeatable.")
]
Dev = Annotated[
    list[str] | None, Option(metavar="PATH", help="Likewise. Without it, a slice is held out.")
]
Model = Annotated[
    str | None,
    Option(
        help="A Hugging Face name, a folder or a preset: fast or accurate for tagging; "
        "tiny, small or base for seq2seq; tiny, small, medium or large for speech."
    ),
]
Out = Annotated[str | None, Option(metavar="RUN", help="The run folder. [default: runs/TASK]")]
Workers = Annotated[int | None, Option(help="Processes, or GPUs. [default: to fill the machine]")]
InitFrom = Annotated[
    str | None, Option(metavar="RUN", help="Start from its weights, with a fresh optimizer.")
]
Fresh = Annotated[bool, Option("--fresh", help="Start over, and set the old run aside.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting of docs/settings.md. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]

Saved = Annotated[Path, Argument(metavar="MODEL", help="A run folder or a model folder.")]
OwnTask = Annotated[
    str | None, Option(help="module:factory for your own task; seq2seq for a Hugging Face name.")
]
Beam = Annotated[int | None, Option(min=1, help="1 is greedy. [default: the model's own]")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="Where the model runs.")]
Dtype = Annotated[protocols.Dtype, Option(help="The precision of its arithmetic.")]
