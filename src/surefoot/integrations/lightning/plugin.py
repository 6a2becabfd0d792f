"""The precision plugin, which is where Lightning lets casting and the optimizer's step change."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from surefoot.integrations.hosted import HostedGuard, evaluating
from surefoot.integrations.lightning import limits
from surefoot.integrations.lightning.metrics import MeteredRunner

_NAMES = {"32-true": "fp32", "bf16-mixed": "bf16", "16-mixed": "fp16"}


class _Guard(HostedGuard):
    _runner_kind = MeteredRunner


class GuardedPrecision(Precision):
    """A checkpoint holds the guard's state under this class's name, so the name has to stay."""

    def __init__(self, precision: Any, options: Mapping[str, Any]) -> None:
        self.precision, self.options = precision, options
        self.guard: HostedGuard | None = None
        """There is one for the length of a `fit`."""
        self.applied = False
        """Whether the gradients that are in place are to be applied."""
        self._module: Any = None
        self._state: dict[str, Any] = {}
        self._unverified = False

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        module: Any = model if isinstance(model, pl.LightningModule) else model.module
        if module is not self._module:
            self._module, self._state = module, {}
        if self._module.trainer.state.fn == TrainerFn.FITTING:
            limits.check_fit(self._module, optimizers)
            self.guard = _Guard(model, optimizers, _NAMES[self.precision], self.options)
            self.load_state_dict(self._state)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        if self.guard:
            self.guard.release()
        self._state, self.guard = self.state_dict(), None

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        """The guard has set the precision already, and for the backward pass too."""
        yield

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with (
            self.guard.autocast()
            if self.guard
            else evaluating(self._module, _NAMES[self.precision], self.options, self._state)
        ):
            yield

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: pl.LightningModule, closure: Callable[[], Any], **_: Any
    ) -> Any:
        loss = closure()
        if self.applied and self.guard:
            self._after_closure(model, optimizer)  # on_before_optimizer_step, and clipping
            self.guard.update()
            self._unverified = True
        self.applied, optimizer._opt_called = False, True  # or a scheduler warns after a skip
        return loss

    def verify(self) -> None:
        """No step has yet looked at the weights that the last update made."""
        if self.guard and self._unverified:
            self._unverified = False
            self.guard.verify()

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() if self.guard else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        if self.guard and state_dict:
            self.guard.load_state_dict(state_dict)
