"""CTC: the head, the loss, and consistency regularisation (arXiv 2410.05101)."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

Counts = NDArray[np.int64]
_ODDS_OF_BLANK = 4


class Head(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, vocabulary)
        # From an even start, a common word can take the blank's part and cover the pauses. The
        # model then memorises a small corpus with its words in the wrong places, and drops repeats.
        self.output.bias.data[0] += math.log(_ODDS_OF_BLANK * vocabulary)

    def forward(self, x: Tensor, training: bool) -> Tensor:
        logits: Tensor = self.output(functional.dropout(x, 0.1, training))
        return logits


def loss(logits: Tensor, frames: Counts, targets: Tensor, tokens: Counts, blank: int) -> Tensor:
    """Return the CTC loss summed over the batch, in fp32.

    An inf is kept, for the guard to trace.
    """
    scores = logits.float().log_softmax(-1).transpose(0, 1)
    return torch.ctc_loss(scores, targets, frames.tolist(), tokens.tolist(), blank, 0).sum()


def inconsistency(logits: Tensor, frames: Counts) -> Tensor:
    """Return CR-CTC's penalty, summed over real frames. The batch's halves are two views.

    Each view is drawn towards the other, which is held fixed, by their KL divergence.
    """
    logs = logits.float().log_softmax(-1)
    others = logs.detach().roll(len(logs) // 2, 0)
    real = torch.from_numpy(np.arange(logs.shape[1]) < frames[:, None]).to(logs.device)
    return (functional.kl_div(logs, others, reduction="none", log_target=True).sum(2) * real).sum()
