"""Checking one record, in either native form: tokens with tags, or text with spans.

Both become the columns `tokens`, `tags` (IOB2) and `spaces` (whether whitespace follows each
token; null when the file does not say).
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from surefoot.errors import BadExample
from surefoot.protocols import Example
from surefoot.tasks.tagging.schemes import OUTSIDE, UNKNOWN, to_iob2
from surefoot.tasks.tagging.words import places_in, strings

_TAG_FIELDS = ("tags", "labels", "ner_tags")
_BAD_TYPE = "wrong-type"
UNLABELLED = "No token has an annotation. Label the row, with O outside entities, or remove it."
EMPTY = "It has no tokens. Remove the row."


def check(record: Mapping[str, Any]) -> Example:
    tags = next((record[name] for name in _TAG_FIELDS if record.get(name) is not None), None)
    if record.get("tokens") is not None and tags is not None:
        return _from_tags(strings(record["tokens"], "tokens"), tags, record.get("text"))
    if record.get("text") is not None and record.get("spans") is not None:
        return _from_spans(record["text"], record["spans"])
    if "paragraphs" in record:
        raise BadExample(
            "missing-field", "This is spaCy 2's JSON. Run `spacy convert` on the file."
        )
    has = ", ".join(record)
    message = f'A row needs "tokens" and "tags", or "text" and "spans". It has: {has:.200}.'
    raise BadExample("missing-field", message)


def _from_tags(tokens: list[str], tags: object, text: object) -> Example:
    if isinstance(tags, list) and tags and isinstance(tags[0], int):
        raise BadExample(_BAD_TYPE, "Its tags are numbers. Replace them with names, such as B-LOC.")
    names = strings(tags, "tags")
    if len(tokens) != len(names):
        raise BadExample(
            "length-mismatch",
            f"{len(tokens)} tokens and {len(names)} tags. Give each token one tag.",
        )
    if not all(tokens):
        raise BadExample("empty", f"Token {tokens.index('') + 1} is empty. Remove it and its tag.")
    places = places_in(text, tokens)
    spaces = [*(a[1] < b[0] for a, b in pairwise(places)), False] if places else None
    return _example(tokens, to_iob2(names), spaces)


def _from_spans(text: object, spans: object) -> Example:
    from surefoot.tasks.tagging.tokenizer import Tokenizer

    if not isinstance(text, str) or not isinstance(spans, list):
        raise BadExample(_BAD_TYPE, '"text" must be a string and "spans" a list.')
    words = Tokenizer()([text])
    starts, ends = words.starts.tolist(), words.ends.tolist()
    first_at = {start: token for token, start in enumerate(starts)}
    last_at = {end: token for token, end in enumerate(ends)}
    tags, previous = [OUTSIDE] * len(starts), (0, 0, "")
    for start, end, label in sorted({_span(span, text) for span in spans}):
        shown = f"{label} {start}-{end} ({text[start:end]!r:.60})"
        if start < previous[1]:
            other = f"{previous[2]} {previous[0]}-{previous[1]}"
            raise BadExample("overlapping-spans", f"{shown} overlaps {other}. Keep one of them.")
        if start not in first_at or end not in last_at:
            raise BadExample(
                "misaligned-span",
                f"{shown} {'ends' if start in first_at else 'starts'} inside a word or on "
                "whitespace. Offsets count characters from 0, and the end is exclusive.",
            )
        first, last = first_at[start], last_at[end]
        tags[first : last + 1] = [f"B-{label}"] + [f"I-{label}"] * (last - first)
        previous = start, end, label
    tokens = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    return _example(tokens, tags, [end not in first_at for end in ends])


def _span(span: object, text: str) -> tuple[int, int, str]:
    match span:
        case {"start": int(start), "end": int(end), "label": str(label)} if label.strip():
            if 0 <= start < end <= len(text):
                return start, end, label
            raise BadExample(
                "misaligned-span",
                f"{label} {start}-{end} is empty, or outside the text's {len(text)} characters. "
                "Correct its offsets.",
            )
    raise BadExample(
        _BAD_TYPE, f'A span needs whole numbers "start" and "end", and a "label": {span!r:.80}.'
    )


def _example(tokens: list[str], tags: list[str], spaces: list[bool] | None) -> Example:
    if not tokens:
        raise BadExample("empty", EMPTY)
    if tags.count(UNKNOWN) == len(tags):
        raise BadExample("unlabelled", UNLABELLED)
    fields = {"tokens": tokens, "tags": tags, "spaces": spaces}
    return Example(fields, size=len(tokens), key=" ".join(tokens))
