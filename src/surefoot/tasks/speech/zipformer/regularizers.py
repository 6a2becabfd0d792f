"""Modules that leave activations unchanged, and modify gradients to keep them in a useful range.

What they add is proportional to the incoming gradient, so a loss scale cancels out. Each acts on a
random fraction of the passes, and keeps no state that a later pass depends on.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surefoot.tasks.speech.zipformer.schedules import Schedule, TrainingSchedule
from surefoot.utils.cpu_kernels import Floats, array, can_use_kernel, empty_like
from surefoot.utils.numba_kernels import kernel

_DEFAULT_PROBABILITY: Schedule = {0: 0.5, 8000: 0.125}
_BALANCER_GRAD_SCALE = 0.04
_TINY = 1e-20


class Regularizer(nn.Module):
    latest: dict[str, Tensor | float] | None = None
    """The statistics from the last pass in which it acted."""


class Balancer(Regularizer):
    """Keeps each channel's fraction of positive values, and its mean magnitude, within bounds."""

    def __init__(
        self,
        positive: tuple[Schedule, Schedule] = (0.05, 0.95),
        magnitude: tuple[Schedule, Schedule] = (0.2, 100),
        probability: Schedule = _DEFAULT_PROBABILITY,
    ) -> None:
        super().__init__()
        self._positive, self._magnitude, self._probability = positive, magnitude, probability

    def forward(self, x: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        if not schedule or not schedule.chance(self._probability):
            return x
        # The bounds are turned into those of mean / deviation and of rms, as for a Gaussian.
        means = [
            0.8139535143 * _atanh(2 * schedule.at(fraction) - 1) for fraction in self._positive
        ]
        sizes = [math.sqrt(math.pi / 2) * schedule.at(size) for size in self._magnitude]
        return modify_gradient(x, partial(self._balance, means, sizes))

    def _balance(self, means: list[float], sizes: list[float], x: Tensor, grad: Tensor) -> Tensor:
        """Add the penalty's gradient, which is linear in each channel's values, scaled to rms 1."""
        mean, square = _moments(x)
        deviation, rms = (square - mean * mean).clamp(min=_TINY).sqrt(), square.sqrt()
        ratio = mean / deviation
        off_centre = (ratio - ratio.clamp(*means)).sign() / deviation
        off_size = (rms - rms.clamp(*sizes)).sign() / square.clamp(min=_TINY)
        level, tilt = off_centre + off_size * mean, off_size * deviation - off_centre * ratio
        scale = _BALANCER_GRAD_SCALE / torch.hypot(level, tilt).clamp(min=_TINY)
        level, slope = (level * scale).float(), (tilt * scale / deviation).float()
        self.latest = {"unbalanced": ((off_centre != 0) | (off_size != 0)).float().mean()}
        if not can_use_kernel(x):
            push = torch.addcmul(level, x - mean.float(), slope)
            return torch.addcmul(grad, grad.abs(), push).to(grad.dtype)
        shape, result = (-1, x.shape[-1]), empty_like(x)
        line = array(mean.float()), array(level), array(slope)
        _push(array(x, *shape), array(grad, *shape), *line, array(result, *shape))
        return result


class Whiten(Regularizer):
    """Keeps a few directions from taking all of the variance.

    The metric is 1 where the covariance is a multiple of the identity, and at most the number of
    channels in a group.
    """

    def __init__(self, limit: Schedule, groups: int = 1, strength: float = 0.01) -> None:
        super().__init__()
        self._limit, self._groups, self._strength = limit, groups, strength

    def forward(self, x: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        if not schedule or not schedule.chance(0.25):
            return x
        return modify_gradient(x, partial(self._whiten, schedule.at(self._limit)))

    def _whiten(self, limit: float, x: Tensor, grad: Tensor) -> Tensor:
        rows = x.float().reshape(-1, self._groups, x.shape[-1] // self._groups)
        rows = (rows - rows.mean(0)).transpose(0, 1)
        covariance = rows.mT @ rows
        covariance /= covariance.diagonal(0, 1, 2).mean() + _TINY
        metric = covariance.square().sum() / x.shape[-1]
        self.latest = {"whitening": metric, "limit": limit}
        if x.is_cpu and metric < limit:  # on a GPU, this test would force a sync
            return grad
        covariance.diagonal(0, 1, 2).sub_(metric)
        push = (rows @ covariance).transpose(0, 1).reshape(x.shape)
        size = torch.linalg.vector_norm(grad, dtype=torch.float32) * (metric >= limit)
        return push.mul_(self._strength * size / (push.norm() + _TINY)).add_(grad).to(grad.dtype)


def limit_param_value(
    parameter: Tensor, low: Schedule, high: float, schedule: TrainingSchedule | None
) -> Tensor:
    """With probability 0.6, reverse a gradient that would move `parameter` further out of range."""
    if not schedule or not schedule.chance(0.6):
        return parameter
    lower = schedule.at(low)

    def reverse_outward(x: Tensor, grad: Tensor) -> Tensor:
        return torch.where(x < lower, -grad.abs(), torch.where(x > high, grad.abs(), grad))

    return modify_gradient(parameter, reverse_outward)


def modify_gradient(x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return `x` unchanged. In the backward pass, its gradient becomes `change(x, gradient)`."""
    result: Tensor = _ModifyGradient.apply(x, change)
    return result


def statistics(model: nn.Module) -> dict[str, dict[str, float]]:
    """Return the latest statistics of each regularizer, by module name."""
    found = ((n, m.latest) for n, m in model.named_modules() if isinstance(m, Regularizer))
    return {
        name: {key: round(float(value), 3) for key, value in latest.items()}
        for name, latest in found
        if latest
    }


class _ModifyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.change = change
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        with torch.autocast(x.device.type, enabled=False):
            return ctx.change(x, gradients[0]), None


def _atanh(x: float) -> float:
    return math.log((1 + x + 1e-10) / (1 - x + 1e-10)) / 2


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and mean square, in fp64 because their difference can be small."""
    rows = x.reshape(-1, x.shape[-1])
    if can_use_kernel(x):
        mean, square = torch.from_numpy(_sums(array(rows))) / len(rows)
        return mean, square
    variance, mean = (one.double() for one in torch.var_mean(rows.float(), 0, correction=0))
    return mean, variance + mean * mean


@kernel
def _sums(x: Floats) -> NDArray[np.float64]:
    sums = np.zeros((2, x.shape[1]))
    for row in range(x.shape[0]):
        for c in range(x.shape[1]):
            value = np.float64(x[row, c])
            sums[0, c] += value
            sums[1, c] += value * value
    return sums


@kernel
def _push(x: Floats, grad: Floats, mean: Floats, level: Floats, slope: Floats, out: Floats) -> None:
    for row in range(x.shape[0]):
        for c in range(x.shape[1]):
            push = level[c] + slope[c] * (x[row, c] - mean[c])
            out[row, c] = grad[row, c] + abs(grad[row, c]) * push
