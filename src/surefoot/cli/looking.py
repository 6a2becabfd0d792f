"""`diagnose`."""

from pathlib import Path
from typing import Annotated

import typer

from surefoot.cli import options
from surefoot.files import to_json
from surefoot.report import words


def diagnose(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A log, or a folder with one.")],
    as_json: options.Json = False,
) -> None:
    """Say why a run failed: Surefoot's, or one of icefall, transformers, Lightning or spaCy."""
    from surefoot.report import diagnosis

    result = diagnosis.diagnose(path)
    print(to_json(result) if as_json else words.diagnosis(result))
