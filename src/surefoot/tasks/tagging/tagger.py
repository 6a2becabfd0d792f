"""What the two kinds of tagging model share: batches, scores and decoding."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import compute
from torch import Tensor, nn

from surefoot.data.rows import flatten
from surefoot.tasks.base import Spec
from surefoot.tasks.tagging import entities
from surefoot.tasks.tagging.crf import viterbi
from surefoot.tasks.tagging.predictor import Predictor
from surefoot.tasks.tagging.schemes import UNKNOWN, tag_names
from surefoot.tasks.tagging.words import Words
from surefoot.tensors import to_device


class Batch(NamedTuple):
    inputs: tuple[Tensor, ...]
    offsets: Tensor
    tags: Tensor
    """[tokens]: what to learn. Negative where there is no annotation, or a label that is new."""
    gold: NDArray[np.int64]
    """[tokens]: what to score against, as places in `tag_names(labels)`."""
    labels: list[str]
    """The model's labels, then any new ones in this batch."""
    weight: int
    """The tokens that have a tag to learn."""


class Tagger(nn.Module, Predictor):
    """`forward(*encode(words))` scores each tag for each token: [tokens, tags]."""

    allowed: Tensor

    def __init__(self, spec: Spec) -> None:
        nn.Module.__init__(self)
        Predictor.__init__(self, spec)
        self._number = {UNKNOWN: -1} | {tag: number for number, tag in enumerate(self.tags)}
        allowed = torch.zeros(len(self.tags) + 1, len(self.tags) + 1)
        for inside in range(2, len(self.tags), 2):  # I-X follows only B-X and I-X
            allowed[:, inside] = -torch.inf
            allowed[inside - 1 : inside + 1, inside] = 0
        self.register_buffer("allowed", allowed, persistent=False)

    @abstractmethod
    def encode(self, words: Words) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        """Summed over the batch."""

    def transitions(self) -> Tensor:
        return self.allowed

    def collate(self, rows: pa.Table) -> Batch:
        words = words_in(rows["tokens"])
        encoded = flatten(rows["tags"])[0].dictionary_encode()
        names, number, labels = encoded.dictionary.to_pylist(), self._number, self.labels
        if new := sorted({name[2:] for name in names if name not in number}):
            labels = labels + new
            number = number | {tag: place for place, tag in enumerate(tag_names(labels))}
        gold = np.array([number[name] for name in names], np.int64)[encoded.indices.to_numpy()]
        tags = np.where(gold < len(self.tags), gold, -1)
        tensors = torch.from_numpy(words.offsets), torch.from_numpy(tags)
        return Batch(self.encode(words), *tensors, gold, labels, int((tags >= 0).sum()))

    def count(self, batch: Batch) -> dict[str, float]:
        scores = self(*batch.inputs)
        predicted = viterbi(scores, self.transitions(), batch.offsets)
        totals = {"loss": self.loss(scores, batch).item(), "weight": batch.weight}
        return totals | entities.count(batch.gold, predicted, batch.labels)

    def best_tags(self, words: Words) -> NDArray[np.int64]:
        scores = self(*to_device(self.encode(words), self.allowed.device))
        if not scores.sum(dtype=torch.float32).isfinite():
            raise FloatingPointError("the model's scores are not finite")
        return viterbi(scores, self.transitions(), torch.from_numpy(words.offsets))


def words_in(sentences: pa.Array | pa.ChunkedArray) -> Words:
    """From a column of token lists, without making a Python string of each token."""
    tokens, offsets = flatten(sentences)
    whole = pa.ListArray.from_arrays([0, len(tokens)], tokens)
    lengths = compute.utf8_length(tokens).to_numpy()
    ends = (lengths + 1).cumsum(dtype=np.int64) - 1
    return Words(compute.binary_join(whole, " ")[0].as_py(), ends - lengths, ends, offsets)
