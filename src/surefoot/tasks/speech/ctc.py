"""CTC: the head, the loss, and greedy and prefix beam search."""

import heapq
import math
from collections import defaultdict
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

Counts = NDArray[np.int64]
Tokens = tuple[int, ...]
_HOPELESS = 20  # below a frame's best log-probability


class Head(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, vocabulary)

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        logits: Tensor = self.output(functional.dropout(x, 0.1, noisy))
        return logits


def loss(logits: Tensor, frames: Counts, targets: Tensor, tokens: Counts, blank: int) -> Tensor:
    """Summed over the batch, in fp32. An infinity is left as it is, for the guard to trace."""
    scores = logits.float().log_softmax(-1).transpose(0, 1)
    return torch.ctc_loss(scores, targets, frames.tolist(), tokens.tolist(), blank, 0).sum()


def search(logits: Tensor, frames: Counts, blank: int, beam: int) -> list[Tokens]:
    if beam == 1:
        paths = (path[:n] for path, n in zip(logits.argmax(-1).tolist(), frames, strict=True))
        return [tuple(token for token, _ in groupby(path) if token != blank) for path in paths]
    scores = logits.float().log_softmax(-1).cpu()
    return [_prefixes(one[:n], blank, beam) for one, n in zip(scores, frames, strict=True)]


def _prefixes(scores: Tensor, blank: int, beam: int) -> Tokens:
    """Each prefix has the probability of its paths that end in a blank, and of the others."""
    kept: dict[Tokens, list[float]] = {(): [1, 0]}
    values, tokens = scores.double().topk(min(beam + 1, scores.shape[1]))
    for row, choices in zip(values.tolist(), tokens.tolist(), strict=True):
        grown: dict[Tokens, list[float]] = defaultdict(lambda: [0, 0])
        for score, token in zip(row, choices, strict=True):
            if score < row[0] - _HOPELESS:
                break
            probability = math.exp(score)
            for prefix, (parted, joined) in kept.items():
                if token == blank:
                    grown[prefix][0] += (parted + joined) * probability
                elif prefix[-1:] == (token,):
                    grown[prefix][1] += joined * probability
                    grown[*prefix, token][1] += parted * probability
                else:
                    grown[*prefix, token][1] += (parted + joined) * probability
        best = heapq.nlargest(beam, grown.items(), lambda item: sum(item[1]))
        kept = {prefix: [one / sum(best[0][1]) for one in pair] for prefix, pair in best}
    return next(iter(kept))
