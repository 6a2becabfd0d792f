"""What the user asks of decoding. It needs no torch."""

from typing import NamedTuple


class Sampling(NamedTuple):
    top_k: int
    """How many of the likeliest tokens to sample from. 0 is all."""
    temperature: float
    seed: int


class Decoding(NamedTuple):
    longest: int
    """The most tokens of an output."""
    beam: int | None = None
    """None is the model's own."""
    n_best: int | None = None
    """The number of outputs for each source, with their scores. None is one, with no score."""
    sampling: Sampling | None = None
