"""Attention weights, and the two kinds of module that share them within a layer."""

import math

import torch
from torch import Tensor, nn

from surefoot.tasks.speech.zipformer.context import Context
from surefoot.tasks.speech.zipformer.modules import scaled_linear, tanh, whitening_schedule
from surefoot.tasks.speech.zipformer.regularizers import Balancer, Whiten
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule
from surefoot.utils.linear import Linear

_LARGEST_SCORE, _PENALTY = 25, 1e-4


def relative_positions(frames: int, width: int, device: torch.device, cached: int = 0) -> Tensor:
    """Return the encodings of the offsets from 1 - frames - cached to frames - 1: [offsets, width].

    Distant offsets are compressed, as in icefall's `CompactRelPositionalEncoding`.
    """
    offsets = torch.arange(1 - frames - cached, frames, device=device).float()
    knee = math.sqrt(width)
    squeezed = knee * offsets.sign() * (offsets.abs() / knee).log1p()
    angles = (squeezed * (2 * math.pi / width)).atan()[:, None]
    angles = angles * torch.arange(1, width // 2 + 1, device=device)
    table = torch.stack([angles.cos(), angles.sin()], -1).flatten(1)
    table[:, -1] = 1
    return table


class AttentionWeights(nn.Module):
    """Multi-head attention weights, with relative position scores."""

    def __init__(self, width: int, heads: int, query: int, position: int, table: int) -> None:
        super().__init__()
        self._heads, self._sizes = heads, [heads * query, heads * query, heads * position]
        self.expand = scaled_linear(width, sum(self._sizes), query**-0.25)
        self.positions = scaled_linear(table, heads * position, 0.05, bias=False)
        self.balancer = Balancer((0.4, 0.6), (0, 100), 0.025)
        self.whiten = Whiten(whitening_schedule(3), heads, 0.025)

    def forward(
        self, x: Tensor, table: Tensor, context: Context, schedule: TrainingSchedule | None
    ) -> Tensor:
        """Return the weights, [batch, heads, frames, cached + frames]."""
        queries, keys, position_queries = self.expand(x).split(self._sizes, -1)
        keys = context.with_cached(self, self.whiten(self.balancer(keys, schedule), schedule))
        scores = by_head(queries, self._heads) @ by_head(keys, self._heads).mT
        if not schedule or not schedule.chance({0: 0.5, 4000: 0}):
            scores = scores + self._by_offset(position_queries, table)
        if context.bias is not None:
            scores += context.bias
        if schedule and schedule.chance(0.1):
            excess = (scores.masked_fill(scores.isneginf(), 0).abs() - _LARGEST_SCORE).relu()
            schedule.penalties.append(_PENALTY * excess.sum(dtype=torch.float32))
        return scores.softmax(-1).to(queries.dtype)

    def _by_offset(self, position_queries: Tensor, table: Tensor) -> Tensor:
        frames = position_queries.shape[1]
        seen = table.shape[0] + 1 - frames
        keys = self.positions(table).T.unflatten(0, (self._heads, -1))
        if torch.compiler.is_compiling():  # `unfold` would fix the number of frames in a trace
            rows, columns = (torch.arange(n, device=keys.device) for n in (frames, seen))
            keys = keys[:, :, frames - 1 - rows[:, None] + columns]
        else:
            keys = keys.unfold(2, seen, 1).flip(2)
        keys = keys.transpose(1, 2)  # [heads, from, position, to]
        scores: Tensor = by_head(position_queries, self._heads).permute(1, 2, 0, 3) @ keys
        return scores.permute(2, 0, 1, 3)


class SelfAttention(nn.Module):
    """Applies precomputed attention weights to its own values."""

    def __init__(self, width: int, values: int) -> None:
        super().__init__()
        self.expand, self.project = Linear(width, values), scaled_linear(values, width, 0.05)
        self.whiten = Whiten(whitening_schedule(7.5, 3))

    def forward(
        self, x: Tensor, weights: Tensor, context: Context, schedule: TrainingSchedule | None
    ) -> Tensor:
        mixed = weights @ by_head(context.with_cached(self, self.expand(x)), weights.shape[1])
        return self.whiten(self.project(mixed.transpose(1, 2).flatten(2)), schedule)


class NonlinearAttention(nn.Module):
    """Applies the first head's attention weights, with a gate before and after."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 3 * width // 4
        self.expand, self.project = Linear(width, 3 * hidden), scaled_linear(hidden, width, 0.05)
        self.gate_balancer = Balancer(({0: 0.25, 20_000: 0.05}, {0: 0.75, 20_000: 0.95}), (0.5, 5))
        self.whiten_values, self.whiten = (
            Whiten(whitening_schedule(5)),
            Whiten(whitening_schedule(5, 3)),
        )
        self.balancer = Balancer((0.3, 0.7), ({0: 0.004, 4000: 0.02}, 100), 0.05)

    def forward(
        self, x: Tensor, weights: Tensor, context: Context, schedule: TrainingSchedule | None
    ) -> Tensor:
        gate, x, after = self.expand(x).chunk(3, -1)
        weights = weights[:, 0]
        if schedule and schedule.chance({0: 0.25, 4000: 0.025}):  # it attends to all frames alike
            weights = weights.detach().sign()
            weights = weights / weights.sum(-1, keepdim=True)
        x = self.whiten_values(x, schedule) * tanh(self.gate_balancer(gate, schedule))
        x = weights @ context.with_cached(self, x)
        return self.balancer(self.whiten(self.project(x * after), schedule), schedule)


def by_head(x: Tensor, heads: int) -> Tensor:
    """Reshape [batch, frames, heads * size] to [batch, heads, frames, size]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
