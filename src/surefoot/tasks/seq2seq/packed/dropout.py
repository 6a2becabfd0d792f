"""Dropout on a CPU, where torch spends longer on its random numbers than on a layer's products."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from surefoot.utils.cpu_kernels import array, can_use_kernel, empty_like
from surefoot.utils.numba_kernels import kernel


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    if rate == 1 or not can_use_kernel(x):
        return functional.dropout(x, rate)
    return _Dropout.apply(x, Noise.draw(rate))  # type: ignore[no-any-return]


class Noise(NamedTuple):
    """A dropout mask. It is a hash of one draw from torch's generator, and so is never stored."""

    rate: float
    seed: int

    @classmethod
    def draw(cls, rate: float) -> "Noise":
        return cls(rate, int(torch.randint(1 << 62, ())) if rate else 0)

    def apply(self, x: Tensor) -> Tensor:
        """Mask a CPU tensor in fp32, outside autograd."""
        if not self.rate:
            return x
        out = empty_like(x)
        _mask(array(x, -1), array(out, -1), *self)
        return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, noise: Noise) -> Tensor:
        context.noise = noise
        return noise.apply(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.noise.apply(gradient), None


@kernel
def _mask(x: NDArray[np.float32], out: NDArray[np.float32], rate: float, seed: int) -> None:
    """Hash each index with MurmurHash3's finaliser, in 32 bits so that the loop vectorises."""
    word = np.uint32
    start, key = word(seed & 0x7FFFFFFF), word(seed >> 31)
    threshold, scale = word(rate * 2**32), np.float32(1 / (1 - rate))
    for i in range(len(x)):
        bits = word(word(word(i) + start) * word(0x9E3779B1)) ^ key
        bits = word(word(bits ^ word(bits >> word(16))) * word(0x85EBCA6B))
        bits = word(word(bits ^ word(bits >> word(13))) * word(0xC2B2AE35))
        out[i] = x[i] * (scale if bits >= threshold else np.float32(0))  # a dropped NaN stays NaN
