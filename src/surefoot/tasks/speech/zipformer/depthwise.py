"""Depthwise convolutions over time and frequency, with "same" padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.speech.zipformer.context import Context
from surefoot.utils.cpu_kernels import Floats, array, can_use_kernel
from surefoot.utils.numba_kernels import kernel


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int, frames: int, bins: int = 1) -> None:
        super().__init__(channels, channels, (frames, bins), groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x`, [batch, frames, bins, channels], keeping its shape."""
        return _depthwise(x, self.weight, self.bias)


class ChunkCausal(nn.Conv2d):
    """The sum of a causal convolution, and of one that sees each chunk alone.

    The second has the weights of `Depthwise`, so an offline model can start a streaming one.
    """

    def __init__(self, channels: int, frames: int) -> None:
        super().__init__(channels, channels, (frames, 1), groups=channels)
        self.causal = Depthwise(channels, frames // 2 + 1)
        self.causal.bias = nn.Parameter(torch.empty(channels).uniform_(-0.1, 0.1))
        self.edges = nn.Parameter(torch.zeros(2, channels, frames))
        """What is added to the second's scale of 1, at the start and at the end of a chunk."""

    def forward(self, x: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        """Convolve `x`, [batch, frames, 1, channels], whose padding is zeros."""
        (batch, frames, _, channels), past = x.shape, self.kernel_size[0] // 2
        size = context.chunks.size if context.chunks else frames
        chunks = functional.pad(x, (0, 0, 0, 0, 0, -frames % size)).reshape(-1, size, 1, channels)
        within = _depthwise(chunks, self.weight, self.bias).reshape(batch, -1, 1, channels)
        x = context.cache.prepend(self, x, past) if context.cache else x
        causal = _depthwise(
            x, functional.pad(self.causal.weight, (0, 0, 0, past)), self.causal.bias
        )
        return causal[:, -frames:] + within[:, :frames] * self._scale(frames, size, context)

    def _scale(self, frames: int, size: int, context: Context) -> Tensor:
        """Where an utterance is one chunk, that ends with the utterance and not with the batch."""
        reach, places = self.kernel_size[0], torch.arange(frames, device=self.edges.device) % size
        ends = size if context.chunks or context.real is None else context.real.sum(1)
        start, end = (
            functional.pad(one, (0, 1)).T for one in (self.edges[0], self.edges[1].flip(1))
        )
        scale = 1 + functional.embedding(places.clamp(max=reach), start)
        return (scale + functional.embedding((ends - 1 - places).clamp(0, reach), end))[
            ..., None, :
        ]


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and can_use_kernel(x) and not torch.is_autocast_enabled("cpu"):
        return _Depthwise.apply(x, weight, bias)
    return _convolve(x, weight, bias)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = [size // 2 for size in weight.shape[2:]]
    y = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, 1, padding, 1, len(weight))
    return y.permute(0, 2, 3, 1)


class _Depthwise(torch.autograd.Function):
    """On a CPU, torch convolves fast, but is several times slower at the weights' gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (x, weight), grad = ctx.saved_tensors, gradients[0].contiguous()
        by_tap = weight.new_zeros(*weight.shape[2:], len(weight))
        _correlate(array(x), array(grad), array(by_tap))
        by_weight = by_tap.permute(2, 0, 1)[:, None]
        return _convolve(grad, weight.flip(2, 3), None), by_weight, grad.sum((0, 1, 2))


@kernel
def _correlate(x: Floats, grad: Floats, out: Floats) -> None:
    """Accumulate the gradient of the weights into `out`, [frames, bins, channels].

    It takes four frames at a time, which saves most loads and stores. A frame that is outside the
    utterance reads zeros. Unsigned indices spare numba its check for negative ones.
    """
    (batch, frames, bins, channels), (kernel_frames, kernel_bins, _) = x.shape, out.shape
    blank = np.zeros((bins, channels), np.float32)
    for n in range(batch):
        for start in range(0, frames, 4):
            for i in range(kernel_frames):
                shift = i - kernel_frames // 2
                t, end = max(start, -shift), min(start + 4, frames, frames - shift)
                if t >= end:
                    continue
                x0, g0 = x[n, t + shift], grad[n, t]
                x1, g1 = (x[n, t + shift + 1], grad[n, t + 1]) if t + 1 < end else (blank, blank)
                x2, g2 = (x[n, t + shift + 2], grad[n, t + 2]) if t + 2 < end else (blank, blank)
                x3, g3 = (x[n, t + shift + 3], grad[n, t + 3]) if t + 3 < end else (blank, blank)
                for j in range(kernel_bins):
                    side = j - kernel_bins // 2
                    for place in range(max(0, -side), min(bins, bins - side)):
                        f, g = np.uint64(place), np.uint64(place + side)
                        for c in range(channels):
                            near = out[i, j, c] + x0[g, c] * g0[f, c] + x1[g, c] * g1[f, c]
                            out[i, j, c] = near + x2[g, c] * g2[f, c] + x3[g, c] * g3[f, c]
