"""Word and character error rates, as counts that add up across batches."""

from collections.abc import Mapping
from typing import Any

from surefoot.errors import require

_ERRORS = ("substitutions", "deletions", "insertions")


def counts(outputs: list[str], references: list[str]) -> dict[str, int]:
    jiwer = require("jiwer", "speech", "Scoring transcripts")
    words, characters = (
        align(references, outputs) for align in (jiwer.process_words, jiwer.process_characters)
    )
    return {
        **{kind: getattr(words, kind) for kind in _ERRORS},
        "words": sum(map(len, words.references)),
        "character_errors": sum(getattr(characters, kind) for kind in _ERRORS),
        "characters": sum(map(len, characters.references)),
    }


def scores(totals: Mapping[str, float]) -> dict[str, Any]:
    errors = {kind: int(totals[kind]) for kind in _ERRORS}
    return {
        "wer": 100 * sum(errors.values()) / totals["words"],
        "cer": 100 * totals["character_errors"] / totals["characters"],
        "words": int(totals["words"]),
        **errors,
    }
