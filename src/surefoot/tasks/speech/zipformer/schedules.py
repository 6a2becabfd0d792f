"""The randomness and the scheduled values of one training pass."""

import random
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Schedule = float | dict[float, float]
"""A constant, or a piecewise-linear function of the batch count, like icefall's ScheduledFloat."""

T = TypeVar("T")
_DROPOUT: Schedule = {0: 0.3, 20_000: 0.1}


class TrainingSchedule:
    """Evaluates schedules and makes random choices for one training pass.

    All randomness derives from torch's generator, so that the guard can repeat a pass exactly.
    """

    def __init__(self, batch_count: float, dropout: float | None = None) -> None:
        self._batch_count, self._random = (
            batch_count,
            random.Random(int(torch.randint(1 << 62, ()))),
        )
        self.dropout = self.at(_DROPOUT) if dropout is None else dropout
        self.penalties: list[Tensor] = []
        """Terms that contribute their gradient, but not their value, to the loss."""

    def at(self, schedule: Schedule) -> float:
        """Return the value of `schedule` at the current batch count."""
        if not isinstance(schedule, dict):
            return schedule
        return float(np.interp(self._batch_count, list(schedule), list(schedule.values())))

    def chance(self, probability: Schedule) -> bool:
        """Return True with this probability."""
        return self._random.random() < self.at(probability)

    def choice(self, options: Sequence[T]) -> T:
        return self._random.choice(options)

    def dropout_mask(self, x: Tensor) -> Tensor:
        """Return a dropout mask that all frames share: [batch, 1, channels]."""
        draws = torch.rand(len(x), 1, x.shape[-1], device=x.device)
        return (draws >= self.dropout) / (1 - self.dropout)


def keep_mask(x: Tensor, rate: Schedule, schedule: TrainingSchedule | None) -> Tensor | None:
    """Return 0 for each utterance that skips a module, and 1 for the others: [batch, 1, ...]."""
    if not schedule or not (rate := schedule.at(rate)):
        return None
    return (torch.rand(len(x), *[1] * (x.dim() - 1), device=x.device) >= rate).float()


def add(x: Tensor, branch: Tensor, keep: Tensor | None) -> Tensor:
    """Add a residual branch, masked by `keep`."""
    return x + branch if keep is None else torch.addcmul(x, branch, keep)
