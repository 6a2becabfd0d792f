"""A running average of the weights, which is what gets evaluated and kept when it is on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLES = 16  # in the average's memory. More would make each step pay for a whole sparse table.


class Average:
    """Exponential, and corrected for its start as Adam's moments are. A decay of 0 is off."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay, self._every = decay, max(1, round(1 / (1 - decay) / _SAMPLES))
        self._live = {n: p for n, p in model.named_parameters() if decay and p.requires_grad}
        self.weights = {name: p.detach().clone() for name, p in self._live.items()}
        self._step = self._rollbacks = 0
        self._total = 0.0

    @torch.no_grad()
    def update(self, step: int, rollbacks: int, now: bool = False) -> None:
        """After a rollback it starts again, since it may have taken in damaged weights."""
        if rollbacks != self._rollbacks or not self._total:
            for name, weights in self.weights.items():
                weights.copy_(self._live[name])
            self._step, self._rollbacks, self._total = step, rollbacks, 1 - self._decay
        elif step - self._step >= (1 if now else self._every):
            kept = self._decay ** (step - self._step)
            self._step, self._total = step, self._total * kept + 1 - kept
            for name, weights in self.weights.items():
                weights.lerp_(self._live[name], (1 - kept) / self._total)

    def forget(self) -> None:
        self._total = 0

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "place": (self._step, self._rollbacks, self._total)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._rollbacks, self._total = state["place"]
        for name, weights in self.weights.items():
            weights.copy_(state["weights"][name])


@contextmanager
def wearing(model: nn.Module, weights: Mapping[str, Any]) -> Iterator[None]:
    """Give the model other weights for a while. Its own are held in their place meanwhile."""
    own = {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor)} if weights else {}
    once = {(t.data_ptr(), t.shape): name for name, t in own.items() if name in weights}
    pairs = [(own[name], weights[name]) for name in once.values()]
    _exchange(pairs)
    try:
        yield
    finally:
        _exchange(pairs)


def _exchange(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for one, other in pairs:
        held = one.clone()
        one.copy_(other)
        other.copy_(held)
