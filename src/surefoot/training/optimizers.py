"""The optimizer of a run: AdamW with row-wise Adagrad for sparse tables, or SGD for everything."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surefoot.kernels import kernel
from surefoot.sparse import coalesce, compiled_for
from surefoot.training.settings import Optim


class Optimizers:
    """A module with `sparse = True`, as `nn.Embedding` can be, has a sparse gradient."""

    def __init__(self, model: nn.Module, settings: Optim) -> None:
        tables = {id(m.weight) for m in model.modules() if getattr(m, "sparse", None) is True}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.dense: list[Tensor] = [p for p in trained if id(p) not in tables]
        self.sparse: list[Tensor] = [p for p in trained if id(p) in tables]
        assert settings.lr and settings.sparse_lr and settings.sparse_eps
        self._parts: list[torch.optim.Optimizer] = []
        if settings.name == "sgd":
            self._parts.append(torch.optim.SGD(trained, settings.lr))
        else:
            matrices = [p for p in self.dense if p.dim() > 1]
            groups: list[dict[str, Any]] = [
                {"params": matrices, "weight_decay": settings.weight_decay},
                {"params": [p for p in self.dense if p.dim() <= 1], "weight_decay": 0.0},
            ]
            self._parts.append(torch.optim.AdamW(groups, settings.lr, fused=True))
            if self.sparse:
                self._parts.append(RowAdagrad(self.sparse, settings.sparse_lr, settings.sparse_eps))

    def step(self, factor: float) -> None:
        """Apply the gradients at `factor` times the peak rate, and clear them."""
        for optimizer in self._parts:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
        for parameter in (*self.dense, *self.sparse):
            parameter.grad = None

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self._parts, states, strict=True):
            optimizer.load_state_dict(state)


class RowAdagrad(torch.optim.Optimizer):
    """Adagrad with one accumulator for each row. It reads and writes only the rows in a batch."""

    def __init__(self, tables: list[Tensor], lr: float, eps: float) -> None:
        super().__init__(tables, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in (table for table in group["params"] if table.grad is not None):
                if not self.state[table]:
                    self.state[table]["squares"] = table.new_zeros(len(table))
                gradient, squares = coalesce(table.grad), self.state[table]["squares"]
                rows, values = gradient.indices()[0], gradient.values()
                if compiled_for(table):
                    arrays = (
                        t.detach().numpy() for t in (table, squares, rows, values.contiguous())
                    )
                    _update(*arrays, group["lr"], group["eps"])
                else:
                    squares.index_add_(0, rows, values.square().mean(1))
                    rates = group["lr"] / (squares[rows].sqrt() + group["eps"])
                    table.index_add_(0, rows, values * rates[:, None], alpha=-1)


@kernel
def _update(
    table: NDArray[np.float32],
    squares: NDArray[np.float32],
    rows: NDArray[np.int64],
    values: NDArray[np.float32],
    lr: float,
    eps: float,
) -> None:
    width = table.shape[1]
    for n, row in enumerate(rows):
        total = np.float32(0)
        for j in range(width):
            total += values[n, j] * values[n, j]
        squares[row] += total / width
        rate = np.float32(lr / (np.sqrt(squares[row]) + eps))
        for j in range(width):
            table[row, j] -= rate * values[n, j]
