"""Helpers for passing a model's tensors to numba kernels."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.utils.sparse import has_cpu_kernel

Floats = NDArray[np.float32]
_MAX_THREADS = 4  # kernels are single-threaded; with more threads than this, torch is faster


def can_use_kernel(x: Tensor) -> bool:
    """Return whether a numba kernel can take `x`, and would be faster than torch."""
    if torch.compiler.is_compiling():  # a trace cannot see into a kernel
        return False
    return has_cpu_kernel(x) and torch.get_num_threads() <= _MAX_THREADS


def array(x: Tensor, *shape: int) -> Floats:
    """Return `x` as a numpy array, which shares its memory if `x` is contiguous."""
    return x.detach().contiguous().view(shape or x.shape).numpy()


def empty_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)
