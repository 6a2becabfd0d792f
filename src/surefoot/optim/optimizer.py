"""The built-in optimizers of `optim.name`: AdamW, Adafactor, ScaledAdam and SGD.

All but SGD update sparse embeddings with row-wise Adagrad. AdamW is torch's functional one, since
a `torch.optim.Optimizer` imports the compiler, which costs each worker 70 MB and over a second.

To add one, put its name in `config.schema.Optim`, its state in `Optimizer._new_state` and its
update in `Optimizer.step`. For one task, overriding `Task.build_optimizer` is enough.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.adamw import adamw

from surefoot.comm.collectives import Group
from surefoot.comm.dtensors import local
from surefoot.config.schema import Optim
from surefoot.optim import adafactor, scaled_adam
from surefoot.optim.scaled_adam import State
from surefoot.utils.numba_kernels import dot_rows, kernel
from surefoot.utils.sparse import coalesce, has_cpu_kernel, sparse_weight_ids


class Optimizer:
    """A built-in optimizer, with the part of torch's interface that the guard uses.

    It has two parameter groups, dense and sparse, whose peak learning rates are in `peak_lrs`.
    They start as `configured_lrs`, and the guard may lower them.
    """

    group = Group()
    """The ranks that any sharded parameters are spread over. Each updates its own rows."""

    def __init__(self, named: Mapping[str, Tensor], tables: set[int], settings: Optim) -> None:
        """`tables` are the ids of the parameters that have sparse gradients."""
        assert settings.lr and settings.sparse_lr and settings.sparse_eps
        self._sgd, self._decay = settings.name == "sgd", settings.weight_decay
        self._factored, self._scaled = settings.name == "adafactor", settings.name == "scaled-adam"
        self.configured_lrs = settings.lr, settings.lr if self._sgd else settings.sparse_lr
        self.peak_lrs, self._betas = list(self.configured_lrs), (settings.beta1, settings.beta2)
        self._eps, self.named, self.sparse_ids = settings.sparse_eps, named, tables
        dense, sparse = ([p for p in named.values() if (id(p) in tables) == s] for s in (0, 1))
        self.param_groups: list[dict[str, Any]] = [{"params": dense}, {"params": sparse}]
        self.set_lr_factor(1)
        self.state = {} if self._sgd else self._new_state(dense, sparse)

    @classmethod
    def of(cls, model: nn.Module, settings: Optim) -> Self:
        """Make the optimizer for a model's trainable parameters."""
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        return cls(named, sparse_weight_ids(model), settings)

    def set_lr_factor(self, factor: float) -> None:
        """Set each group's learning rate to `factor` times its peak."""
        self.factor = factor
        for group, peak in zip(self.param_groups, self.peak_lrs, strict=True):
            group["lr"] = factor * peak

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients, and free them."""
        dense, sparse = self.param_groups
        if self._sgd:
            for parameter in self.named.values():
                if parameter.grad is not None:
                    local(parameter).add_(local(parameter.grad), alpha=-dense["lr"])
        elif self._scaled:
            scaled_adam.update(dense["params"], self.state, dense["lr"], self.group)
        else:
            update = self._adafactor if self._factored else self._adamw
            update([p for p in dense["params"] if p.dim() > 1], dense["lr"], self._decay)
            update([p for p in dense["params"] if p.dim() <= 1], dense["lr"], 0.0)
        for table in () if self._sgd else sparse["params"]:
            self._adagrad(table, sparse["lr"])
        for parameter in self.named.values():
            parameter.grad = None

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return each parameter's state, under the parameter's name."""
        return {name: self.state[p] for name, p in self.named.items() if p in self.state}

    def load_state_dict(self, stored: dict[str, dict[str, Tensor]]) -> None:
        for name, state in self.state_dict().items():
            for key, tensor in state.items():
                tensor.copy_(stored[name][key])

    def for_guard(self) -> list[Any]:
        """Return the optimizers that the guard steps, snapshots and restores."""
        return [self]

    def broadcast_state(self, group: Group, source: int = 0) -> None:
        """Overwrite every rank's state with that of rank `source`."""
        group.broadcast((t for state in self.state_dict().values() for t in state.values()), source)

    def state_bytes(self) -> int:
        """Return the memory that the state takes on this rank."""
        return sum(local(one).nbytes for state in self.state.values() for one in state.values())

    def _new_state(self, dense: list[Tensor], sparse: list[Tensor]) -> dict[Tensor, State]:
        state = {table: {"squares": table.new_zeros(len(table))} for table in sparse}
        if self._scaled:
            return state | scaled_adam.new_state(dense)
        new_state = adafactor.new_state if self._factored else _moments
        return state | {parameter: new_state(parameter) for parameter in dense}

    def _adafactor(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        adafactor.update(parameters, self.state, lr, weight_decay, self.group)

    def _adamw(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        used = [parameter for parameter in parameters if parameter.grad is not None]
        adamw(
            [local(parameter) for parameter in used],
            [local(parameter.grad) for parameter in used],
            [local(self.state[parameter]["exp_avg"]) for parameter in used],
            [local(self.state[parameter]["exp_avg_sq"]) for parameter in used],
            [],
            [self.state[parameter]["step"] for parameter in used],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _adagrad(self, table: Tensor, lr: float) -> None:
        """Apply Adagrad with one accumulator per row. Only the rows in the batch are touched."""
        if table.grad is None:
            return
        gradient, squares = coalesce(table.grad), self.state[table]["squares"]
        rows, values = gradient.indices()[0], gradient.values().contiguous()
        if has_cpu_kernel(table):
            arrays = table.detach().numpy(), squares.numpy(), rows.numpy(), values.numpy()
            _row_adagrad(*arrays, lr, self._eps)
        else:
            squares.index_add_(0, rows, values.square().mean(1))
            row_lrs = lr / (squares[rows].sqrt() + self._eps)
            table.index_add_(0, rows, values * row_lrs[:, None], alpha=-1)


def _moments(parameter: Tensor) -> dict[str, Tensor]:
    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
    return moments | {"step": torch.zeros((), device=parameter.device)}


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
        squares[row] += dot_rows(values, n, values, n) / width
        row_lr = np.float32(lr / (np.sqrt(squares[row]) + eps))
        for j in range(width):
            table[row, j] -= row_lr * values[n, j]
