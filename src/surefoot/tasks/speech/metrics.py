"""Word and character error rates, as counts that add up across batches."""

import math
import unicodedata
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from surefoot.errors import require
from surefoot.tasks.speech.text.units import Units, tidy

_NORMALIZER = "normalizer "  # with a name after it, the key of a count that says which was used
_ERRORS = ("substitutions", "deletions", "insertions")
_MARKS = {"equal": "", "substitute": "S", "delete": "D", "insert": "I"}


def counts(outputs: list[str], references: list[str]) -> dict[str, int]:
    """Return word and character edit counts for a batch."""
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


def compared(
    outputs: list[str], references: list[str], units: Units
) -> tuple[dict[str, int], list[str]]:
    """Return the counts after the model's text normalisation, and the outputs after it."""
    if not units.normalizer:
        return counts(outputs, references), outputs
    raw = _raw_counts(outputs, references) | {_NORMALIZER + units.normalizer: 1}
    outputs, references = (list(map(units.normalized, one)) for one in (outputs, references))
    return counts(outputs, references) | raw, outputs


def missed(row: Mapping[str, Any]) -> dict[str, int]:
    """Return the counts of an empty output."""
    raw = _raw_counts([""], [tidy(row["text"])]) if "normalized" in row else {}
    return counts([""], [_reference(row)]) | raw


def error(row: Mapping[str, Any], output: str) -> dict[str, Any] | None:
    """Return what is wrong with a row's output, or None if it is right."""
    if not (found := counts([output], [expected := _reference(row)]))["character_errors"]:
        return None
    texts = {"expected": expected, "predicted": output}
    return {**texts, "alignment": aligned(output, expected), **found}


def _reference(row: Mapping[str, Any]) -> str:
    return tidy(row.get("normalized", row["text"]))


def _raw_counts(outputs: list[str], references: list[str]) -> dict[str, int]:
    found = counts(outputs, references)
    return {"raw_errors": sum(found[kind] for kind in _ERRORS), "raw_words": found["words"]}


def aligned(output: str, reference: str) -> list[str]:
    """Return the reference, the output and the edits (S, D, I) as three lines in columns."""
    found = require("jiwer", "speech", "Scoring transcripts").process_words([reference], [output])
    columns = [("REF:", "HYP:", "")]
    for chunk in found.alignments[0]:
        expected = found.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        predicted = found.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs = zip_longest(expected, predicted, fillvalue="***")
        columns += [(*pair, _MARKS[chunk.type]) for pair in pairs]
    padded = [
        [cell + " " * (max(map(_width, column)) - _width(cell)) for cell in column]
        for column in columns
    ]
    return [" ".join(line).rstrip() for line in zip(*padded, strict=True)]


def _width(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    shown = (one for one in text if unicodedata.category(one) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(one) in ("W", "F")) for one in shown)


def scores(totals: Mapping[str, float]) -> dict[str, Any]:
    """Return WER and CER, in percent, from counts summed over a corpus."""
    errors = {kind: int(totals.get(kind, 0)) for kind in _ERRORS}
    words, raw = int(totals.get("words", 0)), dict[str, Any]()
    if totals.get("raw_words"):
        names = (key.removeprefix(_NORMALIZER) for key in totals if key.startswith(_NORMALIZER))
        raw = {"normalizer": next(names, None)}
        raw["raw_wer"] = 100 * totals["raw_errors"] / totals["raw_words"]
    return {
        "wer": 100 * sum(errors.values()) / words if words else math.nan,
        "cer": 100 * totals["character_errors"] / totals["characters"] if words else math.nan,
        **raw,
        "words": words,
        **errors,
    }
