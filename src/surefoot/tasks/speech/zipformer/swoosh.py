"""SwooshL and SwooshR: softplus(x - shift) - 0.08 x - offset, with any dropout in the same pass."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.utils.cpu_kernels import Floats, array, can_use_kernel, empty_like
from surefoot.utils.numba_kernels import kernel

f32 = np.float32
_LEAK = 0.08


class Swoosh(NamedTuple):
    shift: float
    offset: float

    def __call__(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Activate `x` [batch, ..., channels], then apply dropout `mask` [batch, 1, channels]."""
        result: Tensor = _Swoosh.apply(x, mask, self)
        return result


SWOOSH_L, SWOOSH_R = Swoosh(4.0, 0.035), Swoosh(1.0, 0.313261687)


class _Swoosh(torch.autograd.Function):
    """Saves only its input and the mask for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, curve: Swoosh) -> Tensor:
        ctx.save_for_backward(x, mask)
        ctx.shift = curve.shift
        if can_use_kernel(x):
            y, factors = empty_like(x), _factors(x, mask)
            shape = len(factors), -1, factors.shape[1]
            _forward(
                array(x, *shape), factors, f32(curve.shift), f32(curve.offset), array(y, *shape)
            )
            return y
        y = functional.softplus(x.float() - curve.shift).add_(x, alpha=-_LEAK).sub_(curve.offset)
        return (y if mask is None else y.mul_(mask)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (x, mask), (gradient,) = ctx.saved_tensors, gradients
        if can_use_kernel(x):
            result, factors = empty_like(x), _factors(x, mask)
            shape = len(factors), -1, factors.shape[1]
            grad = array(x, *shape), array(gradient, *shape)
            _backward(*grad, factors, f32(ctx.shift), array(result, *shape))
            return result, None, None
        result = (x.float() - ctx.shift).sigmoid_().sub_(_LEAK).mul_(gradient)
        return (result if mask is None else result.mul_(mask)).to(x.dtype), None, None


def _factors(x: Tensor, mask: Tensor | None) -> Floats:
    """Return the mask as rows. Without one, a row spans a frame, which vectorises better."""
    return np.ones((1, x[0, 0].numel()), f32) if mask is None else array(mask, len(x), -1)


@kernel
def _exp_neg_abs(z: np.float32) -> np.float32:
    """Return exp(-|z|) to fp32 precision. Unlike a call to libm, this lets a loop vectorise."""
    power = min(abs(z), f32(80)) * f32(1.442695041)
    exponent = np.int32(power + f32(0.5))
    r = (f32(exponent) - power) * f32(0.693147181)
    tail = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    scale = np.int32((127 - exponent) << 23).view(np.float32)
    return f32((f32(1) + r * (f32(1) + r * (f32(0.5) + r * tail))) * scale)


@kernel
def _forward(
    x: Floats, factors: Floats, shift: np.float32, offset: np.float32, out: Floats
) -> None:
    for n in range(x.shape[0]):
        for t in range(x.shape[1]):
            for c in range(x.shape[2]):
                z = x[n, t, c] - shift
                e = _exp_neg_abs(z)
                s = e / (f32(2) + e)  # log(1 + e) is 2 atanh(s)
                q = s * s
                tail = f32(2 / 7) + q * (f32(2 / 9) + q * (f32(2 / 11) + q * f32(2 / 13)))
                softplus = max(z, f32(0)) + s * (
                    f32(2) + q * (f32(2 / 3) + q * (f32(0.4) + q * tail))
                )
                out[n, t, c] = (softplus - f32(_LEAK) * x[n, t, c] - offset) * factors[n, c]


@kernel
def _backward(x: Floats, grad: Floats, factors: Floats, shift: np.float32, out: Floats) -> None:
    for n in range(x.shape[0]):
        for t in range(x.shape[1]):
            for c in range(x.shape[2]):
                z = x[n, t, c] - shift
                e = _exp_neg_abs(z)
                sigmoid = (f32(1) if z > 0 else e) / (f32(1) + e)
                out[n, t, c] = (sigmoid - f32(_LEAK)) * grad[n, t, c] * factors[n, c]
