"""Stepping the optimizers and schedulers, at a rate that a rollback may have lowered."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from surefoot import allocation
from surefoot.errors import InputError
from surefoot.guard import gradients

_LEAP = 4


@dataclass
class Lowering:
    """Rates are summed over the parameter groups."""

    ceiling: float = math.inf
    share: float = 1.0
    """Of the scheduled rate. It falls to hold a warm-up under the ceiling, and never rises."""
    shown: list[list[float]] | None = None
    """Each group's scheduled and lowered rate, while the group holds the lowered one."""
    steered: bool = False
    """The host sets rates itself, so between steps the groups hold its own."""


class Updater:
    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
            raise InputError("ReduceLROnPlateau needs a score. Leave it out, and step it yourself.")
        self.optimizers, self._schedulers = optimizers, schedulers
        self.lowering = Lowering()
        self.adaptive = not all(isinstance(optimizer, torch.optim.SGD) for optimizer in optimizers)
        self.last_rate = 0.0
        """That of the last step, or 0: reading a rate that is a tensor could wait for a device."""

    def parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return [*{id(p): p for g in groups for p in g["params"] if p.requires_grad}.values()]

    def clear_gradients(self) -> None:
        """Of frozen parameters too: an optimizer applies any gradient that it finds."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                gradients.clear(group["params"])

    def rate(self) -> float:
        """What the next step would use."""
        return sum(self._lowered(self._scheduled()))

    def leaps(self) -> bool:
        """Whether the next step's rate is far above the last."""
        return self.last_rate > 0 and self.rate() > _LEAP * self.last_rate

    def lower(self, share: float, for_good: bool) -> None:
        """To a share of the present rate. `for_good` keeps a warm-up from raising it again."""
        if for_good and (rate := self.rate()):
            self.lowering.ceiling = share * rate
        self._set(self._scheduled())
        self.lowering.share, self.lowering.shown = self.lowering.share * share, None

    def step(self) -> bool:
        """False if memory ran out with the update half done."""
        if not any(isinstance(group["lr"], Tensor) for group in self._groups()):
            self.last_rate = self.rate()
        if self.lowering.share == 1:
            whole = all(map(_step, self.optimizers))
        else:
            scheduled = self._scheduled()
            self._set(self._lowered(scheduled))
            whole = all(map(_step, self.optimizers))
            self._set(scheduled)
            self.lowering.shown = None
        for scheduler in self._schedulers:
            scheduler.step()
        if self.lowering.share < 1 and not self.lowering.steered:
            scheduled = self._scheduled()
            self._set(self._lowered(scheduled))
            self.lowering.shown = [scheduled, self._rates()]
        return whole

    def _groups(self) -> list[dict[str, Any]]:
        return [g for o in self.optimizers for g in o.param_groups if g.get("lr") is not None]

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups()]

    def _set(self, rates: list[float]) -> None:
        for group, rate in zip(self._groups(), rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _scheduled(self) -> list[float]:
        rates, state = self._rates(), self.lowering
        if state.shown is None:
            return rates
        scheduled, lowered = state.shown
        if rates == lowered:
            return scheduled
        # Some schedulers multiply the rate that they find, and others overwrite it.
        multiplied = sum(rates) ** 2 < sum(scheduled) * sum(lowered)
        self._set([rate / state.share for rate in rates] if multiplied else rates)
        state.shown, state.steered = None, True
        return self._rates()

    def _lowered(self, scheduled: list[float]) -> list[float]:
        if sum(scheduled) * self.lowering.share > self.lowering.ceiling:
            self.lowering.share = self.lowering.ceiling / sum(scheduled)
        return [rate * self.lowering.share for rate in scheduled]


def _step(optimizer: Any) -> bool:
    """Step, and try again if memory ran out before anything had changed."""
    used = (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    first, known = next(used, None), len(optimizer.state)
    # An optimizer starts with its first parameter, and torch counts each change made in place.
    state = optimizer.state.get(first)
    watched = [first, *(state.values() if isinstance(state, dict) else ())]
    versions = [(tensor, tensor._version) for tensor in watched if isinstance(tensor, Tensor)]
    for pause in allocation.PAUSES:
        try:
            optimizer.step()
        except Exception as error:
            if not allocation.is_allocation_failure(error):
                raise
        else:
            return True
        if any(tensor._version != version for tensor, version in versions):
            break
        for parameter in list(optimizer.state)[known:]:  # state that it had only begun to make
            del optimizer.state[parameter]
        allocation.recover(pause)
    return False
