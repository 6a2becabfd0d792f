"""What the two kinds of tagging model share: tags, batches, decoding and prediction."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surefoot.data.rows import flatten
from surefoot.errors import BadExample
from surefoot.tasks.base import Spec
from surefoot.tasks.tagging import entities
from surefoot.tasks.tagging.crf import viterbi
from surefoot.tasks.tagging.native import strings
from surefoot.tasks.tagging.schemes import UNKNOWN, tag_names
from surefoot.tasks.tagging.tokenizer import Tokenizer
from surefoot.tasks.tagging.words import Tokenized, Words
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


class Tagger(nn.Module, ABC):
    """`forward(*encode(words))` scores each tag for each token: [tokens, tags]."""

    allowed: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.labels: list[str] = spec["labels"]
        self.tags = tag_names(self.labels)
        self.tokenize = Tokenizer(spec["tokenizer"])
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
        words = Words.of(rows["tokens"])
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

    def predict(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """Text gives character spans. Tokens give tags too."""
        given = [_text_or_tokens(one) for one in inputs]
        texts = iter(self._tag_texts([one for one in given if isinstance(one, str)]))
        tokens = iter(self._tag_tokens([one for one in given if not isinstance(one, str)]))
        return [next(texts if isinstance(one, str) else tokens) for one in given]

    def _tag_texts(self, texts: list[str]) -> list[dict[str, Any]]:
        if not texts:
            return []
        words = self.tokenize(texts)
        return self._spans(texts, words, self._decode(words))

    def _tag_tokens(self, sentences: list[Tokenized]) -> list[dict[str, Any]]:
        if not sentences:
            return []
        words = Words.placed(sentences)
        path = self._decode(words)
        found = self._spans([sentence.text for sentence in sentences], words, path)
        tags, edges = [self.tags[tag] for tag in path.tolist()], pairwise(words.offsets.tolist())
        return [
            {"tokens": sentence.tokens, "tags": tags[start:end], **result}
            for sentence, (start, end), result in zip(sentences, edges, found, strict=True)
        ]

    def _decode(self, words: Words) -> NDArray[np.int64]:
        if not len(words.starts):
            return np.zeros(0, np.int64)
        scores = self(*to_device(self.encode(words), self.allowed.device))
        if not scores.sum(dtype=torch.float32).isfinite():
            raise FloatingPointError("the model's scores are not finite")
        return viterbi(scores, self.transitions(), torch.from_numpy(words.offsets))

    def _spans(
        self, texts: list[str], words: Words, path: NDArray[np.int64]
    ) -> list[dict[str, Any]]:
        """The texts lie one space apart in `words.text`."""
        origins = np.cumsum([0, *(len(text) + 1 for text in texts[:-1])])
        first, last, label = entities.find(path)
        bounds = first.searchsorted(words.offsets)
        origin = np.repeat(origins, np.diff(bounds))
        starts, ends, whole = words.starts[first], words.ends[last], words.text
        columns = starts - origin, ends - origin, label, starts, ends
        spans = [
            {"start": start, "end": end, "label": self.labels[number], "text": whole[a:b]}
            for start, end, number, a, b in zip(*(c.tolist() for c in columns), strict=True)
        ]
        edges = pairwise(bounds.tolist())
        return [{"text": t, "spans": spans[a:b]} for t, (a, b) in zip(texts, edges, strict=True)]


def _text_or_tokens(given: object) -> str | Tokenized:
    match given:
        case str():
            return given
        case {"tokens": [str(), *_] as tokens, **rest}:
            return Tokenized.of(strings(tokens, "tokens"), rest.get("text"))
        case {"text": str(text)}:
            return text
        case {"tokens": tokens}:
            return Tokenized.of(strings(tokens, "tokens"), None)
    raise BadExample("missing-field", 'An input is a string, or a record with "text" or "tokens".')
