"""The Zipformer2 encoder, its stacks and their layers.

Padding never affects a real frame, so an utterance has the same output in any batch.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.speech.zipformer import attention
from surefoot.tasks.speech.zipformer.context import Cache, Chunks, Context, Lengths
from surefoot.tasks.speech.zipformer.modules import (
    BiasNorm,
    Bypass,
    Convolution,
    Downsample,
    FeedForward,
    whitening_schedule,
)
from surefoot.tasks.speech.zipformer.regularizers import Balancer, Whiten
from surefoot.tasks.speech.zipformer.schedules import Schedule, TrainingSchedule, add, keep_mask
from surefoot.tasks.speech.zipformer.subsampling import Subsampling

_WARM_UP = 4000
_SKIP_MIXING: Schedule = {0: 0.2, 4000: 0.05, 16_000: 0}
_SKIP_FEED_FORWARD: Schedule = {0: 0.1, 4000: 0.01, 50_000: 0}


class HalfLayer(nn.Module):
    """Self-attention, convolution and feed-forward. A layer has two of these."""

    def __init__(
        self, shape: Shape, stack: int, hidden: int, magnitude: tuple[float, float]
    ) -> None:
        super().__init__()
        width, (min_abs, max_abs) = shape.width[stack], magnitude
        self.attention = attention.SelfAttention(width, shape.heads[stack] * shape.value[stack])
        self.convolution = Convolution(width, shape.kernel[stack], shape.causal)
        self.feed_forward = FeedForward(width, hidden)
        self.balancer = Balancer((0.3, 0.7), ({0: 0, 4000: min_abs}, max_abs), 0.05)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        attention_keep: Tensor | None,
        context: Context,
        schedule: TrainingSchedule | None,
    ) -> Tensor:
        x = add(x, self.attention(x, weights, context, schedule), attention_keep)
        x = add(x, self.convolution(x, context, schedule), keep_mask(x, _SKIP_MIXING, schedule))
        branch = self.balancer(self.feed_forward(x, schedule), schedule)
        return add(x, branch, keep_mask(x, _SKIP_FEED_FORWARD, schedule))


class Layer(nn.Module):
    def __init__(self, shape: Shape, stack: int, skip_rate: Schedule) -> None:
        super().__init__()
        width, hidden = shape.width[stack], shape.feed_forward[stack]
        self.weights = attention.AttentionWeights(
            width, shape.heads[stack], shape.query[stack], shape.position, shape.position_width
        )
        self.feed_forward = FeedForward(width, hidden * 3 // 4)
        self.nonlinear = attention.NonlinearAttention(width)
        self.first = HalfLayer(shape, stack, hidden, (0.1, 2))
        self.second = HalfLayer(shape, stack, hidden * 5 // 4, (0.2, 4))
        self.mid_bypass, self.bypass = Bypass(width), Bypass(width, skip_rate)
        self.norm_balancer, self.norm = Balancer((0.45, 0.55), (0.2, 4)), BiasNorm(width)
        self.balancer, self.whiten = (
            Balancer((0.45, 0.55), (0.1, 4)),
            Whiten(whitening_schedule(4, 3)),
        )
        # Unused, but icefall's checkpoints and its published parameter counts include it.
        self.vestige = nn.Parameter(torch.full((width,), 0.5))

    def forward(
        self, before: Tensor, table: Tensor, context: Context, schedule: TrainingSchedule | None
    ) -> Tensor:
        weights = self.weights(before, table, context, schedule)
        attention_keep = keep_mask(before, _SKIP_MIXING, schedule)
        x = before + self.feed_forward(before, schedule)
        x = add(x, self.nonlinear(x, weights, context, schedule), attention_keep)
        x = self.mid_bypass(
            before, self.first(x, weights, attention_keep, context, schedule), schedule
        )
        x = self.norm_balancer(self.second(x, weights, attention_keep, context, schedule), schedule)
        x = self.bypass(before, self.norm(x, schedule), schedule)
        return self.whiten(self.balancer(x, schedule), schedule)


class Stack(nn.Module):
    """Layers that run at one frame rate, between downsampling and upsampling."""

    def __init__(self, shape: Shape, number: int) -> None:
        super().__init__()
        self._width, self._unmasked = shape.width[number], shape.unmasked[number]
        self._factor, self._position_width = shape.downsampling[number], shape.position_width
        # Each layer's skip rate falls from 0.5 in turn, from the first layer to the last.
        count, span = shape.layers[number], _WARM_UP / (len(shape.layers) + 1)
        warmup_ends = (span * (number + 1 + place / count) for place in range(count + 1))
        final_skip_rate = 0.035 * math.sqrt(self._factor)
        self.layers = nn.ModuleList(
            Layer(shape, number, {start: 0.5, end: final_skip_rate})
            for start, end in pairwise(warmup_ends)
        )
        if self._factor > 1:
            self.downsample, self.bypass = Downsample(self._factor), Bypass(self._width)

    def forward(
        self,
        x: Tensor,
        lengths: Lengths,
        channel_keep: Tensor | None,
        schedule: TrainingSchedule | None,
        chunks: Chunks | None,
        cache: Cache | None,
    ) -> Tensor:
        """Run the layers.

        `channel_keep` [batch, 1, 2] keeps or drops each half of the masked channels.
        """
        if x.shape[-1] != self._width:
            x = functional.pad(x, (0, self._width - x.shape[-1]))
        before = x
        if self._factor > 1:
            x, lengths = self.downsample(x, lengths)
        chunks = chunks and chunks.downsampled(self._factor)
        if chunks and cache:
            context = Context.continuing(x, chunks, cache, self._factor)
        else:
            context = Context.of(lengths, x, chunks)
        table = attention.relative_positions(
            x.shape[1], self._position_width, x.device, context.cached
        )
        table = functional.dropout(table, 0.15, schedule is not None)
        mask = self._mask(channel_keep)
        x = x if mask is None else x * mask
        for layer in self.layers:
            x = layer(x, table, context, schedule)
            x = x if mask is None else x * mask
        if self._factor > 1:
            x = x[:, :, None].expand(-1, -1, self._factor, -1).flatten(1, 2)
            x = self.bypass(before, x[:, : before.shape[1]], schedule)
        return x

    def _mask(self, channel_keep: Tensor | None) -> Tensor | None:
        if channel_keep is None or not (masked := self._width - self._unmasked):
            return None
        sizes = masked // 2, masked - masked // 2
        halves = [channel_keep[..., n, None].expand(-1, -1, size) for n, size in enumerate(sizes)]
        return functional.pad(torch.cat(halves, -1), (self._unmasked, 0), value=1)


class Encoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.subsampling = Subsampling(shape.channels, shape.width[0])
        self.stacks = nn.ModuleList(Stack(shape, number) for number in range(len(shape.layers)))
        self.downsample, self._level = Downsample(2), shape.level

    def forward(
        self,
        x: Tensor,
        lengths: Lengths,
        schedule: TrainingSchedule | None,
        chunks: Chunks | None = None,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Lengths]:
        """Encode [batch, frames, bins] to a quarter of the frames, as wide as the widest stack.

        With a `cache`, `x` is the next chunks of a stream, and the `LOOKAHEAD` frames after them.
        """
        x, lengths = self.subsampling(x - self._level, lengths, schedule, cache)
        channel_keep = schedule and (
            torch.rand(len(x), 1, 2, device=x.device) > 0.125
        ).float().cumprod(-1)
        newest = x[..., :0]  # each channel, from the last stack that has it
        for stack in self.stacks:
            x = stack(x, lengths, channel_keep, schedule, chunks, cache)
            rest = newest[..., x.shape[-1] :]
            newest = torch.cat([x, rest], -1) if rest.shape[-1] else x
        if cache:
            cache.frames = cache.frames + x.shape[1]
        x, lengths = self.downsample(newest, lengths)
        return x, lengths
