"""Tokenized sentences, end to end in one string."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from surefoot.data.rows import flatten
from surefoot.tasks.tagging.characters import Characters


@dataclass(frozen=True)
class Words:
    """Token t is `text[starts[t]:ends[t]]`, and sentence s has tokens `offsets[s]:offsets[s+1]`."""

    text: str
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, sentences: pa.Array | pa.ChunkedArray) -> "Words":
        """From a column of token lists, without making a Python string of each token."""
        tokens, offsets = flatten(sentences)
        whole = pa.ListArray.from_arrays([0, len(tokens)], tokens)
        lengths = compute.utf8_length(tokens).to_numpy()
        ends = (lengths + 1).cumsum(dtype=np.int64) - 1
        return cls(compute.binary_join(whole, " ")[0].as_py(), ends - lengths, ends, offsets)

    @cached_property
    def characters(self) -> Characters:
        return Characters.of(self.text)

    def tokens(self) -> list[str]:
        return [
            self.text[a:b] for a, b in zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        ]
