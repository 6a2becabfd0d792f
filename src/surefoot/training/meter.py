"""Running figures between two progress events."""

import time
from typing import Any

from surefoot.training.state import State
from surefoot.training.step import Outcome

_SECONDS = 2.0


class Meter:
    def __init__(self, state: State, progress: float) -> None:
        self._state = state
        self._began, self._progress_at_start = time.perf_counter(), progress
        self._reset()

    def _reset(self) -> None:
        self._loss = self._weight = self._largest_norm = 0.0
        self._since = time.perf_counter()
        self._units, self._seconds = self._state.units, self._state.seconds

    def add(self, outcome: Outcome, progress: float) -> dict[str, Any] | None:
        """Count a step. Every two seconds, and before an evaluation, return the figures since."""
        state = self._state
        self._loss += outcome.loss
        self._weight += outcome.weight
        self._largest_norm = max(self._largest_norm, outcome.grad_norm)
        now = time.perf_counter()
        if now - self._since < _SECONDS and not state.evaluation_due:
            return None
        done = max(progress - self._progress_at_start, 1e-9)
        figures = {
            "step": state.step,
            "progress": progress,
            "loss": self._loss / self._weight if self._weight else 0.0,
            "grad_norm": self._largest_norm,
            "rate": (state.units - self._units) / max(state.seconds - self._seconds, 1e-3),
            "seconds_left": (now - self._began) * (1 - progress) / done,
        }
        self._reset()
        return figures
