"""Multi-head attention over packed tokens."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.tasks.seq2seq.packed.dropout import Noise
from surefoot.tasks.seq2seq.packed.layout import Layout
from surefoot.utils.sparse import has_cpu_kernel

_LONGEST_FOR_PRODUCTS = 96  # beyond this, torch's kernel saves memory, if it has no bias or dropout


class Attention(ABC):
    """How the tokens of a batch attend to each other. Training and decoding differ in it."""

    queries_in_view = keys_in_view = 1
    """The shape of a position bias. In self-attention, the queries are the last of the keys."""

    @abstractmethod
    def __call__(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        scale: float,
        rate: float,
    ) -> Tensor:
        """query, key, value and the result: [tokens, heads, size]. `rate` is that of dropout.

        bias: [1, heads, queries in view, keys in view].
        """

    def needs_keys(self, layer: object) -> bool:
        """Return false if this layer's keys and values are cached, and so are not read."""
        return True


class OverBatch(Attention):
    """Attention from all the tokens of one layout to those of another, or of the same."""

    def __init__(self, queries: Layout, keys: Layout, causal: bool = False) -> None:
        self.queries, self.keys, visible = queries, keys, keys.real[:, None, None]
        if causal:  # padding is on the right, so no real token sees it
            visible = visible.new_ones(1, 1, keys.longest, keys.longest).tril()
        self.mask = mask_of(visible)
        self.queries_in_view, self.keys_in_view = queries.longest, keys.longest

    def __call__(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        scale: float,
        rate: float,
    ) -> Tensor:
        queries, keys = self.queries, self.keys
        suits = rate or bias is not None or keys.longest <= _LONGEST_FOR_PRODUCTS
        is_fp32_on_cpu = all(map(has_cpu_kernel, (query, key, value)))
        if suits and is_fp32_on_cpu and not torch.is_autocast_enabled("cpu"):
            return _ByProducts.apply(query, key, value, bias, self, scale, rate)  # type: ignore[no-any-return]
        query, key, value = (
            layout.pad(one).transpose(1, 2)
            for layout, one in ((queries, query), (keys, key), (keys, value))
        )
        return queries.pack(attend(query, key, value, self.mask, bias, scale, rate).transpose(1, 2))


def mask_of(visible: Tensor) -> Tensor:
    """Return what is added to the scores: 0 where a key is visible, and otherwise -inf."""
    return torch.where(visible, 0.0, -torch.inf)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float,
    rate: float = 0,
) -> Tensor:
    """Attend within padded tensors: [examples, heads, length, size]."""
    terms = [one.to(query.dtype) for one in (mask, bias) if one is not None]
    added = sum(terms[1:], terms[0]) if terms else None
    return functional.scaled_dot_product_attention(query, key, value, added, rate, scale=scale)


class _ByProducts(torch.autograd.Function):
    """Attention as batched products. On short sentences, torch's CPU kernel is 3 times slower."""

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        batch: OverBatch,
        scale: float,
        rate: float,
    ) -> Tensor:
        queries, keys = batch.queries, batch.keys
        query, key, value = queries.by_head(query), keys.by_head(key), keys.by_head(value)
        query = query if scale == 1 else query.mul_(scale)
        scores = (query @ key.mT.contiguous()).add_(batch.mask)  # a transposed operand is slow
        weights = (scores if bias is None else scores.add_(bias)).softmax(3)
        context.noise, context.batch, context.scale = Noise.draw(rate), batch, scale
        context.save_for_backward(query, key, value, weights)
        return queries.from_heads(context.noise.apply(weights) @ value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = context.saved_tensors
        queries, keys, noise = context.batch.queries, context.batch.keys, context.noise
        gradient = queries.by_head(gradient).mul_(queries.real[:, None, :, None].float())
        by_weight = noise.apply(gradient @ value.mT.contiguous())
        by_score = torch._softmax_backward_data(by_weight, weights, 3, weights.dtype)
        by_query = queries.from_heads(by_score @ key)
        return (
            by_query if context.scale == 1 else by_query.mul_(context.scale),
            keys.from_heads(by_score.mT @ query),
            keys.from_heads(noise.apply(weights).mT @ gradient),
            by_score.sum(0, keepdim=True) if context.needs_input_grad[3] else None,
            *[None] * 3,
        )
