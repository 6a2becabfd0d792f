"""The optimizer of a run: AdamW with row-wise Adagrad for sparse tables, or SGD for everything.

It calls torch's functional AdamW. Making a `torch.optim.Optimizer` would import the compiler,
which costs each worker 70 MB and over a second.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.adamw import adamw

from surefoot.kernels import kernel
from surefoot.sparse import coalesce, compiled_for
from surefoot.training.settings import Optim


class Optimizer:
    """A module with `sparse = True`, as `nn.Embedding` can be, has a sparse gradient."""

    def __init__(self, model: nn.Module, settings: Optim) -> None:
        assert settings.lr and settings.sparse_lr and settings.sparse_eps
        self._settings = settings
        self._lr, self._sparse_lr, self._eps = settings.lr, settings.sparse_lr, settings.sparse_eps
        tables = {id(m.weight) for m in model.modules() if getattr(m, "sparse", None) is True}
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.dense: list[Tensor] = [p for p in trained.values() if id(p) not in tables]
        self.sparse: list[Tensor] = [p for p in trained.values() if id(p) in tables]
        self._named = trained
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        if settings.name == "adamw":
            self._state |= {
                table: {"squares": table.new_zeros(len(table))} for table in self.sparse
            }
            for parameter in self.dense:
                self._state[parameter] = {
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                    "step": torch.zeros((), device=parameter.device),
                }

    @torch.no_grad()
    def step(self, factor: float) -> None:
        """Apply the gradients at `factor` times the peak rate, and clear them."""
        if self._settings.name == "sgd":
            for parameter in self._named.values():
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-self._lr * factor)
        else:
            matrices, others = (
                [p for p in self.dense if (p.dim() > 1) == m] for m in (True, False)
            )
            self._adamw(matrices, self._lr * factor, self._settings.weight_decay)
            self._adamw(others, self._lr * factor, 0.0)
            for table in self.sparse:
                self._adagrad(table, self._sparse_lr * factor)
        for parameter in self._named.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """By the name of each parameter."""
        return {name: self._state[p] for name, p in self._named.items() if p in self._state}

    def load_state_dict(self, stored: dict[str, dict[str, Tensor]]) -> None:
        for name, state in self.state_dict().items():
            for key, tensor in state.items():
                tensor.copy_(stored[name][key])

    def _adamw(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        used = [parameter for parameter in parameters if parameter.grad is not None]
        adamw(
            used,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [self._state[parameter]["exp_avg"] for parameter in used],
            [self._state[parameter]["exp_avg_sq"] for parameter in used],
            [],
            [self._state[parameter]["step"] for parameter in used],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _adagrad(self, table: Tensor, lr: float) -> None:
        """One accumulator for each row. Only the rows in the batch are read or written."""
        if table.grad is None:
            return
        gradient, squares = coalesce(table.grad), self._state[table]["squares"]
        rows, values = gradient.indices()[0], gradient.values().contiguous()
        if compiled_for(table):
            arrays = table.detach().numpy(), squares.numpy(), rows.numpy(), values.numpy()
            _row_adagrad(*arrays, lr, self._eps)
        else:
            squares.index_add_(0, rows, values.square().mean(1))
            rates = lr / (squares[rows].sqrt() + self._eps)
            table.index_add_(0, rows, values * rates[:, None], alpha=-1)


@kernel
def _row_adagrad(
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
