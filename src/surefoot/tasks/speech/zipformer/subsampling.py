"""Convolutional subsampling, from filterbanks at 100 frames a second to 50."""

from torch import Tensor, nn

from surefoot.tasks.speech.models.presets import MEL_BINS
from surefoot.tasks.speech.zipformer import swoosh
from surefoot.tasks.speech.zipformer.context import Cache, Context, Lengths
from surefoot.tasks.speech.zipformer.depthwise import Depthwise
from surefoot.tasks.speech.zipformer.modules import (
    BiasNorm,
    scaled_linear,
    whitening_schedule,
)
from surefoot.tasks.speech.zipformer.regularizers import Balancer, Whiten, modify_gradient
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule, add, keep_mask
from surefoot.utils.linear import Linear

_REACH = 3  # of the ConvNeXt, to either side
LOOKAHEAD = 7 + 2 * _REACH
"""The filterbank frames that must follow a chunk before it can be encoded."""
_FIRST_GRADIENT = 0.2  # the first layer's is large, and would be the first to overflow in fp16


class Subsampling(nn.Module):
    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        first, second, third = channels
        self.convolutions = nn.ModuleList(
            [
                nn.Conv2d(1, first, 3, padding=(0, 1)),
                nn.Conv2d(first, second, 3, stride=2),
                nn.Conv2d(second, third, 3, stride=(1, 2)),
            ]
        )
        self.balancers = nn.ModuleList(Balancer(magnitude=(0.2, max_abs)) for max_abs in (1, 4, 4))
        self.convnext = ConvNeXt(third)
        self.project = Linear(((MEL_BINS - 1) // 2 - 1) // 2 * third, width)
        self.whiten, self.norm = Whiten(whitening_schedule(4), strength=0.02), BiasNorm(width)

    def forward(
        self, x: Tensor, lengths: Lengths, schedule: TrainingSchedule | None, cache: Cache | None
    ) -> tuple[Tensor, Lengths]:
        """Map [batch, frames, bins] to [batch, (frames - 7) // 2, width]."""
        x, lengths = x[..., None], (lengths - 7) // 2
        for convolution, balancer in zip(self.convolutions, self.balancers, strict=True):
            x = convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).contiguous()
            if schedule and convolution is self.convolutions[0]:
                x = modify_gradient(x, lambda _, gradient: _FIRST_GRADIENT * gradient)
            x = swoosh.SWOOSH_R(balancer(x, schedule))
        if cache:
            x = cache.prepend(self.convnext, x, _REACH, ahead=_REACH)
            x, lengths = self.convnext(x, schedule)[:, _REACH:-_REACH], lengths - _REACH
        else:
            real = Context.of(lengths, x).real
            x = self.convnext(x if real is None else x * real[..., None], schedule)
        x = self.norm(self.whiten(self.project(x.flatten(2)), schedule), schedule)
        return x * schedule.dropout_mask(x) if schedule else x, lengths


class ConvNeXt(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = Depthwise(channels, 2 * _REACH + 1, 2 * _REACH + 1)
        self.expand = Linear(channels, 3 * channels)
        self.project = scaled_linear(3 * channels, channels, 0.01)
        self.hidden_balancer = Balancer((0.3, 1), (0.75, 5))
        self.balancer, self.whiten = Balancer((0.4, 0.6), (1, 6)), Whiten(5)

    def forward(self, x: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        """Transform `x`, [batch, frames, bins, channels], keeping its shape."""
        hidden = swoosh.SWOOSH_L(self.hidden_balancer(self.expand(self.depthwise(x)), schedule))
        x = add(x, self.project(hidden), keep_mask(x, {0: 0.2, 20_000: 0.015}, schedule))
        return self.whiten(self.balancer(x, schedule), schedule)
