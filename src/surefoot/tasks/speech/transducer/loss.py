"""The simple loss, the bounds that it gives, and the loss within them. Token 0 is the blank.

`targets` is [batch, tokens + 1]: each transcript, and then blanks. Nothing here has an axis for
frames, one for all tokens and one for the vocabulary at once.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.tasks.speech.transducer.lattice import Counts, align, align_monotonic


def even_pace(frames: Counts, tokens: Counts, device: torch.device) -> Tensor:
    """A score for each token arc: 0 where the tokens are evenly spread, and less further off.

    It is minus the KL divergence between the shares of the tokens and of the frames that have
    passed, so it is steepest at the two ends: [batch, frames, tokens + 1].
    """
    t, u = (torch.from_numpy(n).to(device)[:, None, None] for n in (frames, tokens))
    heard = (torch.arange(frames.max(), device=device)[:, None].minimum(t - 1) + 0.5) / t
    said = (torch.arange(tokens.max() + 1, device=device) + 1).minimum(u) / (u + 1)
    return torch.xlogy(said, heard / said) + torch.xlogy(1 - said, (1 - heard) / (1 - said))


def simple_loss(
    heard: Tensor,
    expected: Tensor,
    targets: Tensor,
    frames: Counts,
    tokens: Counts,
    smoothing: float,
    prior: Tensor | float = 0,
    monotonic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss of a joiner that only adds, and the use of each blank and token arc.

    `heard` is [batch, frames, vocabulary], and `expected` is [batch, tokens + 1, vocabulary].
    `smoothing` is the share of each arc's score that comes from `expected` alone, and `prior` is
    added to each token arc's.
    """
    heard, expected = heard.log_softmax(-1), expected.log_softmax(-1)
    joint = (heard.exp() @ expected.exp().mT).clamp(min=torch.finfo(heard.dtype).tiny).log()
    blank = (1 - smoothing) * (heard[..., :1] - joint) + expected[:, None, :, 0]
    of_targets = heard.gather(2, targets[:, None].expand(-1, heard.shape[1], -1))
    token = (1 - smoothing) * (of_targets - joint) + expected.gather(2, targets[..., None]).mT
    over_paths = align_monotonic if monotonic else align
    total, by_blank, by_token = over_paths(blank, token + prior, frames, tokens)
    return -total, by_blank, by_token


def bounds(
    by_blank: Tensor,
    by_token: Tensor,
    frames: Counts,
    tokens: Counts,
    size: int,
    monotonic: bool = False,
) -> Tensor:
    """The `size` places in the transcript to keep at each frame: [batch, frames, size].

    They hold most of the simple loss's paths, and leave a way through if tokens is at most
    (size - 1) frames, or if `monotonic`, at most frames.
    """
    device, size = by_blank.device, min(size, by_blank.shape[2])
    if monotonic:
        first = (by_blank + by_token).unfold(2, size, 1).sum(-1).argmax(2)
    else:
        entering = functional.pad(by_token[..., : by_token.shape[2] - size], (1, 0))
        first = (by_blank.unfold(2, size, 1).sum(-1) - entering).argmax(2)
    t = torch.arange(first.shape[1], device=device)
    last_t, last_u = (torch.from_numpy(one).to(device)[:, None] for one in (frames - 1, tokens))
    first = torch.where(t < last_t, first, (last_u + 1 - size).clamp(min=0))
    fastest = t if monotonic else (size - 1) * t  # as far as a path can have come
    first = fastest - _least_ahead(fastest - _least_ahead(first)).clamp(min=0)
    return first[..., None] + torch.arange(size, device=device)


def pruned_loss(
    logits: Tensor,
    places: Tensor,
    targets: Tensor,
    frames: Counts,
    tokens: Counts,
    prior: Tensor | float = 0,
    monotonic: bool = False,
) -> Tensor:
    """`logits` is [batch, frames, size, vocabulary], at the `places` that `bounds` gave."""
    wanted = targets.gather(1, places.flatten(1)).view_as(places)
    arcs = _LogProbabilities.apply(logits, torch.stack([torch.zeros_like(wanted), wanted], -1))
    pruned = logits.new_full((*places.shape[:2], targets.shape[1]), -math.inf)
    blank, token = (pruned.scatter(2, places, one) for one in arcs.unbind(-1))
    return -(align_monotonic if monotonic else align)(blank, token + prior, frames, tokens)[0]


def _least_ahead(x: Tensor) -> Tensor:
    return x.flip(1).cummin(1).values.flip(1)


class _LogProbabilities(torch.autograd.Function):
    """`log_softmax` and `gather`, without a tensor of zeros as large as the logits."""

    @staticmethod
    def forward(context: Any, logits: Tensor, chosen: Tensor) -> Tensor:
        everything = logits.log_softmax(-1)
        context.save_for_backward(everything, chosen)
        return everything.gather(-1, chosen)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (everything, chosen), (given,) = context.saved_tensors, gradients
        result = everything.exp().mul_(-given.sum(-1, keepdim=True))
        return result.scatter_add_(-1, chosen, given), None
