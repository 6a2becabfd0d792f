"""Running figures between two progress events."""

import time
from collections import Counter
from typing import Any

from surefoot.guard.step import Outcome
from surefoot.training.state import State

_SECONDS = 2.0


class Meter:
    def __init__(self, state: State, progress: float) -> None:
        self._state = state
        self._reset()
        self._began, self._progress_at_start = self._since, progress

    def _reset(self) -> None:
        self._loss = self._weight = self._largest_norm = 0.0
        self._parts: Counter[str] = Counter()
        self._skipped = self._excluded = 0
        self._since = time.perf_counter()
        self._units, self._seconds = self._state.units, self._state.seconds

    def add(self, outcome: Outcome, progress: float) -> dict[str, Any] | None:
        """Count a step. Every two seconds, and before an evaluation, return the figures since.

        The loss is that of the steps that were applied, and the others are counted beside it.
        """
        state = self._state
        self._skipped += not outcome.applied
        self._excluded += len(outcome.excluded)
        if outcome.applied:
            self._loss += outcome.loss * outcome.weight
            self._weight += outcome.weight
            self._parts.update({n: part * outcome.weight for n, part in outcome.parts.items()})
            self._largest_norm = max(self._largest_norm, outcome.grad_norm)
        now = time.perf_counter()
        if now - self._since < _SECONDS and not state.evaluation_due:
            return None
        # The agreed clock is read before a step, so in the first figures it is a step behind.
        seconds = now - self._since if self._since <= self._began else state.seconds - self._seconds
        done = max(progress - self._progress_at_start, 1e-9)
        figures = {
            "step": state.step,
            "progress": progress,
            "loss": self._loss / self._weight if self._weight else None,
            "parts": {name: part / self._weight for name, part in self._parts.items()},
            "skipped": self._skipped,
            "excluded": self._excluded,
            "loss_scale": outcome.loss_scale,
            "grad_norm": self._largest_norm,
            "rate": (state.units - self._units) / max(seconds, 1e-3),
            "seconds_left": (now - self._began) * (1 - progress) / done,
        }
        self._reset()
        return figures
