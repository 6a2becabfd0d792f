"""Sampling tokens. A sentence's draws depend on the seed and the sentence, not on its batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.seq2seq.decoding.options import Sampling
from surefoot.tasks.seq2seq.passes import Padded


class Sampler(NamedTuple):
    options: Sampling
    draws: Tensor
    """Uniform numbers: [sentences, steps]."""

    @classmethod
    def of(cls, options: Sampling, source: Padded, copies: int, steps: int) -> "Sampler":
        """Return the sampler for a batch in which each sentence of `source` is `copies` rows."""
        rows = (ids[real].tolist() for ids, real in zip(source.ids, source.real, strict=True))
        draws = [
            np.random.default_rng([options.seed, len(row), *row]).random((copies, steps))
            for row in rows
        ]
        return cls(options, torch.from_numpy(np.concatenate(draws)).to(source.ids.device))

    def choose(self, logits: Tensor, sentences: Tensor | slice, step: int) -> Tensor:
        """Return a token for each of these sentences: [sentences, 1]."""
        if 0 < self.options.top_k < logits.shape[1]:
            lowest = logits.topk(self.options.top_k).values[:, -1:]
            logits = logits.where(logits >= lowest, -torch.inf)
        below_best = (logits - logits.amax(1, keepdim=True)).double()  # no temperature overflows
        sums = (below_best / self.options.temperature).softmax(1).cumsum(1)
        return torch.searchsorted(sums, (1 - self.draws[sentences, step, None]) * sums[:, -1:])
