"""Telling a model that has gone bad from data that has become hard, and rolling it back."""

import math
from typing import Any, NamedTuple

import numpy as np

from surefoot.events import incident
from surefoot.guard import gradients
from surefoot.guard.attempt import Attempt
from surefoot.guard.diagnosis import NOT_FINITE
from surefoot.guard.history import History, Snapshot
from surefoot.guard.host import Diverged, Host
from surefoot.guard.passes import Piece, Runner
from surefoot.guard.trend import Trend
from surefoot.guard.updates import Updater
from surefoot.protocols import Loss

_CANARY_STEPS = 8
_PROVEN_STEPS, _FORGIVEN_STEPS = 16, 128
_GENTLY = 0.9


class Canary(NamedTuple):
    """A micro-batch that passed not long ago."""

    piece: Piece
    loss: Loss
    step: int


class Recovery:
    def __init__(self, runner: Runner, updater: Updater, host: Host, max_rollbacks: int) -> None:
        self._runner, self._updater, self._host = runner, updater, host
        self._max_rollbacks = max_rollbacks
        self.history = History(runner, updater, host.group, host.snapshots)
        self.trend = Trend()
        self.rollbacks: list[int] = []
        """The step of each."""
        self.canary: Canary | None = None
        self._went_back_to: int | None = None

    @property
    def usual_norm(self) -> float | None:
        return self.history.newest.weight_norm if self.history.newest else None

    def remember(self, step: int, attempt: Attempt, weight_norm: float, notes: Any) -> None:
        """Before a healthy step's update. `weight_norm` is 0 unless a snapshot is due."""
        if not self.trend.settled and self.history.newest:
            return
        if attempt.pieces and (not self.canary or step - self.canary.step >= _CANARY_STEPS):
            examples, members, noise, divisor = attempt.pieces[0]
            kept = Piece(examples.copied(members), np.arange(len(members)), noise, divisor)
            self.canary = Canary(kept, attempt.losses[0], step)
        if self.history.due(step):
            self.snapshot(step, weight_norm, notes)

    def snapshot(self, step: int, weight_norm: float, notes: Any) -> None:
        if error := self.history.keep(step, weight_norm, (self.trend, notes)):
            message = f"Step {step}: no snapshot for a rollback could be kept ({error!r:.200})."
            self._host.emit(incident("snapshot-failed", message, step=step))

    def model_fails(self) -> str | None:
        """The evidence, if the micro-batch that was good no longer is."""
        assert self.canary
        trial = self._runner.probe_exactly(self.canary.piece)
        total, weight = gradients.read(self.canary.loss[:2])
        usual = total / weight if weight else total
        if trial.passed and not self.trend.is_absurd(trial.mean, usual):
            return None
        now = f"loss {trial.mean:.4g}" if trial.passed else "values that are not finite"
        return f"a batch that had loss {usual:.4g} at step {self.canary.step} now has {now} in fp32"

    def better_snapshot(self, attempt: Attempt, loss: float) -> Snapshot | None:
        """The newest that undoes the jump on this step's batch, if any does."""

        def measure() -> float:
            trials = [self._runner.probe_exactly(piece, None) for piece in attempt.pieces]
            mine = {"loss": sum(t.loss for t in trials), "weight": sum(t.weight for t in trials)}
            total = self._host.group.add_counts(mine)
            return total["loss"] / total["weight"]

        enough = loss - (loss - self.trend.best) / 2
        better = [pair for pair in self.history.losses(measure) if pair[0] < enough]
        lowest = min((found for found, _ in better), default=0)
        near = lowest + (self.trend.bar - self.trend.best) / 4  # one batch is a noisy judge
        return next((snapshot for found, snapshot in reversed(better) if found <= near), None)

    def roll_back(self, step: int, evidence: str, target: Snapshot | None = None) -> Any:
        """Restore a snapshot and lower the rate. Returns the notes that were kept with it."""
        usable = self.history.usable()
        if not usable:
            raise Diverged(
                f"The model is broken: {evidence}, and there is no good state to go back to. "
                "Check the weights that it started from."
            )
        if len(self.rollbacks) >= self._max_rollbacks:
            raise Diverged(
                f"The model has diverged: {evidence}. {len(self.rollbacks)} rollbacks have not "
                f"cured it, with the rate down to {self._updater.lowering.share:.2g} of the "
                "scheduled one. Look for an unstable loss or layer, start with a far lower rate, "
                "or raise max_rollbacks."
            )
        again = usable[-1].step == self._went_back_to
        target = usable[0] if again else target or usable[-1]
        share = self._safer_share(step, target, evidence.endswith(NOT_FINITE))
        if share == _GENTLY or not (change := self._host.fall_back_to_known_rates()):
            self._updater.lower(share, for_good=share != _GENTLY)
            change = f"the rate held to {share:.2g} of what it had reached"
        self.rollbacks, self._went_back_to = [*self.rollbacks, step], target.step
        message = (
            f"Step {step}: the model has diverged: {evidence}. Rolled back to before step "
            f"{target.step}, with {change}."
        )
        self._host.emit(incident("diverged", message, step=step, back_to=target.step))
        return self.restore(step, target)

    def restore(self, step: int, target: Snapshot) -> Any:
        self.trend, notes = self.history.restore(target, step)
        return notes

    def _safer_share(self, step: int, target: Snapshot, not_finite: bool) -> float:
        """How far to lower the rate."""
        rate = self._updater.rate()
        rise = rate / target.rate if target.rate else math.inf
        # A rate that has been fine for a while is seldom the cause. If it is, it soon shows again.
        proven = target.step >= _PROVEN_STEPS and rise < (1.05 if self.trend.raised else 2)
        proven |= not_finite and self.trend.settled  # no rate does that to a calm run in one step
        if proven and (not self.rollbacks or step - self.rollbacks[-1] > _FORGIVEN_STEPS):
            return _GENTLY
        if rise < 1.05:
            return 1 / 4
        if target.step >= _PROVEN_STEPS and rise > 8:  # it leapt from a rate that was fine
            return 1 / rise
        if not self._updater.adaptive:  # SGD does best just under the rate at which it blows up
            return max(1 / 8, min(1 / 3, 1 / rise))
        # An adaptive optimizer is harmed long before the loss shows it.
        return max(1 / 64, min(1 / 8, 1 / rise / 4))
