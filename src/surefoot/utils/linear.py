"""Linear layers whose large products go through oneDNN, on the CPUs where that is faster.

torch multiplies fp32 matrices with MKL, which leaves out AVX-512 on AMD's processors. oneDNN uses
it, but compiles a kernel for each new shape, which only a large product repays.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.utils.sparse import has_cpu_kernel

_FEWEST_WEIGHTS, _FEWEST_MULTIPLICATIONS = 40_000, 30_000_000


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _suits_onednn(x, weight):
        return functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    result: Tensor = _Linear.apply(rows, weight, bias)  # type: ignore[no-untyped-call]
    return result.view(*x.shape[:-1], -1)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and _onednn_is_faster()
        and weight.numel() >= _FEWEST_WEIGHTS
        and x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS
        and torch.is_grad_enabled()  # an utterance's output stays the same in a batch of any size
        and has_cpu_kernel(x)
        and has_cpu_kernel(weight)
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


@cache
def _onednn_is_faster() -> bool:
    about: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_amd = "AMD" in about.get("cpu_name", "")
    return bool(is_amd and about.get("avx512_f") and torch.backends.mkldnn.is_available())


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`. `left` is copied unless it is contiguous."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, gradients[0].contiguous()
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        by_weight = None
        if wants_weight:  # the narrower of the two is the one to copy
            is_narrow = x.shape[1] < grad.shape[1]
            by_weight = _product(x.T, grad.T).T if is_narrow else _product(grad.T, x.T)
        by_x = _product(grad, weight.T) if wants_x else None
        return by_x, by_weight, grad.sum(0) if wants_bias else None
