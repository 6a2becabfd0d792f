"""The output layer and cross-entropy in one, a few tokens at a time, never holding all the logits.

torch's `linear_cross_entropy` does not chunk with label smoothing.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_TOKENS_ON_CPU, _LOGITS_ON_GPU = 256, 1 << 26


def can_bypass(head: nn.Module) -> bool:
    """Return whether the head need not be called. The guard's traces and FSDP put hooks on it."""
    is_plain = type(head) is nn.Linear and head.weight.dtype == torch.float32
    return is_plain and not (head._forward_hooks or head._forward_pre_hooks)


def linear_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
) -> Tensor:
    """Return the summed loss. states: [tokens, width]. weight: [vocabulary, width]."""
    size = _TOKENS_ON_CPU if states.is_cpu else max(_TOKENS_ON_CPU, _LOGITS_ON_GPU // len(weight))
    pieces = -(-len(states) // size)
    chunks = zip(states.tensor_split(pieces), labels.tensor_split(pieces), strict=True)
    if not torch.is_grad_enabled():
        losses = [_loss(some, weight, bias, its, smoothing) for some, its in chunks]
    elif torch.is_autocast_enabled(states.device.type):  # the gradients must wait for a loss scale
        losses = [
            checkpoint(_loss, some, weight, bias, its, smoothing, use_reentrant=False)
            for some, its in chunks
        ]
    else:
        return _Fused.apply(states, weight, bias, labels, smoothing, pieces)  # type: ignore[no-any-return]
    return torch.stack(losses).sum()


def _loss(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, smoothing: float
) -> Tensor:
    logits = functional.linear(states, weight, bias).float()
    return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)


class _Fused(torch.autograd.Function):
    """Computes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        smoothing: float,
        pieces: int,
    ) -> Tensor:
        _, trains_weight, trains_bias, *_ = context.needs_input_grad
        by_state, total = torch.empty_like(states), states.new_zeros(())
        by_weight = torch.empty_like(weight) if trains_weight else None
        by_bias = weight.new_zeros(len(weight)) if trains_bias else None
        split = (one.tensor_split(pieces) for one in (states, labels[:, None], by_state))
        for number, (some, its, by_some) in enumerate(zip(*split, strict=True)):
            logs = functional.linear(some, weight, bias).log_softmax(1)
            total -= (1 - smoothing) * logs.gather(1, its).sum()
            if smoothing:
                total -= smoothing / len(weight) * logs.sum()
            by_logit = logs.exp_().sub_(smoothing / len(weight)) if smoothing else logs.exp_()
            by_logit.scatter_add_(1, its, logs.new_full(its.shape, smoothing - 1))
            torch.mm(by_logit, weight, out=by_some)
            if by_weight is not None:
                by_weight.addmm_(by_logit.T, some, beta=min(number, 1))
            if by_bias is not None:
                by_bias += by_logit.sum(0)
        context.gradients = by_state, by_weight, by_bias
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.gradients
        del context.gradients  # autograd may then add to them in place
        return *(one if one is None else one.mul_(scale) for one in gradients), None, None, None
