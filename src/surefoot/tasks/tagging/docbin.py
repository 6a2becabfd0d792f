"""spaCy's `.spacy` files, read as whole columns. Making a `Doc` of each row is far slower."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from surefoot.data.rows import make_rows
from surefoot.data.text import UnreadableFile, open_bytes
from surefoot.errors import require
from surefoot.protocols import Parsed, Rejected
from surefoot.tasks.tagging.native import EMPTY, UNLABELLED
from surefoot.tasks.tagging.schemes import UNKNOWN, tag_names

_MISSING, _INSIDE, _BEGIN = 0, 1, 3  # values of spaCy's ENT_IOB


def inputs(path: Path) -> list[tuple[int, Any]]:
    """Each document's text and tokens, to predict on. It needs no annotation."""
    spacy, docs = _open(path)
    return [
        (number, {"text": doc.text, "tokens": [token.text for token in doc if token.text.strip()]})
        for number, doc in enumerate(docs.get_docs(spacy.vocab.Vocab()), 1)
    ]


def _open(path: Path) -> tuple[Any, Any]:
    spacy = require("spacy", "spacy", "Reading .spacy files")
    with open_bytes(path) as file:
        content = file.read()
    try:
        return spacy, spacy.tokens.DocBin().from_bytes(content)
    except (ValueError, KeyError, TypeError, AssertionError) as error:
        reason = "Not a spaCy DocBin, or one that was cut short. Write the file again."
        raise UnreadableFile(path, 1, reason) from error


def read(path: Path) -> Parsed:
    """A row's line is its document's number in the file, from 1."""
    spacy, docs = _open(path)
    if not len(docs):
        return Parsed(make_rows({}, [], [], []), [])
    wanted = spacy.attrs.ORTH, spacy.attrs.ENT_IOB, spacy.attrs.ENT_TYPE
    if not set(wanted) <= set(docs.attrs):
        reason = "It was saved without entities. Add ENT_IOB and ENT_TYPE to the DocBin's attrs."
        raise UnreadableFile(path, 1, reason)
    table = np.concatenate(docs.tokens)
    orth, iob, kind = (table[:, docs.attrs.index(attribute)] for attribute in wanted)
    strings = {spacy.strings.get_string_id(string): string for string in docs.strings}
    try:
        (words, word), (labels, label) = _look_up(orth, strings), _look_up(kind, strings)
    except KeyError as error:
        reason = "It refers to a string that it does not hold. Write the file again."
        raise UnreadableFile(path, 1, reason) from error

    # spaCy makes tokens of line breaks and extra spaces. `predict` never does, so they go.
    blank = np.array([not text.strip() for text in words], bool)[word]
    spaces = np.concatenate(docs.spaces).ravel() | np.append(blank[1:], False)
    doc = np.repeat(np.arange(len(docs)), [len(tokens) for tokens in docs.tokens])
    tags = _tags(iob, label, kind != 0, doc, ~blank)
    doc, word, spaces = doc[~blank], word[~blank], spaces[~blank]

    lengths = np.bincount(doc, minlength=len(docs))
    offsets = pa.array(np.append(0, lengths.cumsum()), pa.int32())
    unspaced = pa.array([bool(flags.get("has_unknown_spaces")) for flags in docs.flags])
    names = pa.array([UNKNOWN, *tag_names(labels)])
    columns = {
        "tokens": pa.ListArray.from_arrays(offsets, pa.array(words, pa.string()).take(word)),
        "tags": pa.ListArray.from_arrays(offsets, names.take(tags + 1)),
        "spaces": pa.ListArray.from_arrays(offsets, spaces, mask=unspaced),
    }
    keys = compute.binary_join(columns["tokens"], " ").to_pylist()
    rows = make_rows(columns, np.arange(len(docs)) + 1, lengths, keys)
    usable = np.bincount(doc[tags >= 0], minlength=len(docs)) > 0
    rejected = [
        Rejected(number + 1, *(("unlabelled", UNLABELLED) if lengths[number] else ("empty", EMPTY)))
        for number in np.flatnonzero(~usable).tolist()
    ]
    return Parsed(rows.filter(usable), rejected)


def _look_up(hashes: NDArray[np.uint64], strings: dict[int, str]) -> tuple[list[str], NDArray[Any]]:
    """The distinct strings, and each hash's place among them."""
    encoded = pa.array(hashes).dictionary_encode()
    distinct = [strings[key] if key else "" for key in encoded.dictionary.to_pylist()]
    return distinct, encoded.indices.to_numpy()


def _tags(
    iob: NDArray[np.uint64],
    label: NDArray[np.int32],
    typed: NDArray[np.bool_],
    doc: NDArray[np.int64],
    kept: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """The kept tokens' places in `tag_names`, or -1. An entity begins at its first kept token."""
    in_entity = typed & ((iob == _INSIDE) | (iob == _BEGIN))
    same = (np.diff(label, prepend=-1) == 0) & (np.diff(doc, prepend=-1) == 0)
    entity = np.cumsum(~(in_entity & np.roll(in_entity, 1) & (iob == _INSIDE) & same))[kept]
    continues = np.diff(entity, prepend=-1) == 0
    outside = np.where(iob[kept] == _MISSING, -1, 0)
    return np.where(in_entity[kept], 2 * label[kept] + 1 + continues, outside)
