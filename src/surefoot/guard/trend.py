"""What the loss has been doing, and whether a new step is out of line.

The bars are high on purpose. Skipping the hard batches of a healthy run would change what it
learns, so a step is only in doubt when it is far worse than anything that noise explains.
"""

import math
from dataclasses import dataclass, field
from statistics import median

_RECENT = 32  # steps that a spike has to stand out from
_SMOOTHED = 16  # steps in the median that is the loss's level
_FEWEST = 8
_LASTING, _LASTING_LEAP = 12, 3


@dataclass
class Trend:
    losses: list[float] = field(default_factory=list)
    opening: float = 0
    """The loss of the model before it had learned anything."""
    best: float = 0
    spread: float = 0
    """The noise of a step's loss, when the level was at its best."""
    largest_norm: float = 0
    usual_weight: float = 0
    spikes: int = 0
    """In a row."""
    raised: int = 0
    """Steps in a row with the level above the bar."""
    leapt: int = 0
    """Steps in a row that are no spikes, yet have twice the loss of any just before them."""

    def is_spike(self, loss: float, norm: float, weight: float) -> bool:
        if len(self.losses) < _FEWEST:
            return bool(self.losses) and self.is_absurd(loss, max(self.losses))
        low, high = min(self.losses), max(self.losses)
        noisier = math.sqrt(max(1, self.usual_weight / weight))  # the short end of an epoch
        bar = max(high + 4 * (high - low), high + 2 * abs(high), self.opening + abs(self.opening))
        steep = len(self.losses) == _RECENT and norm > 30 * noisier * self.largest_norm > 0
        return steep or loss > high + noisier * (bar - high)

    def is_absurd(self, loss: float, usual: float) -> bool:
        """Whether a batch that used to have the `usual` loss shows a model that has come apart."""
        return not loss - usual <= max(100 * abs(usual), 10 * abs(self.opening), 1e-6)

    @property
    def bar(self) -> float:
        """A level above this has doubled, or lost a good part of all that was gained."""
        gained, size = self.opening - self.best, abs(self.best)
        share = min(size, max(0.3 * gained, 0.25 * size))
        return self.best + max(3 * self.spread, 0.03 * gained, share)

    def has_jumped(self, loss: float) -> bool:
        """Whether the loss has been up for long enough, and still is."""
        return (self.raised >= _LASTING or self.leapt >= _LASTING_LEAP) and loss > self.bar

    @property
    def settled(self) -> bool:
        """Whether the model is as good as it has been, and so worth keeping."""
        if not self.losses:
            return True
        near = self.best + (self.bar - self.best) / 2
        return not (self.spikes or self.raised or self.leapt) and median(self.losses[-5:]) <= near

    def record(self, loss: float, norm: float, weight: float) -> None:
        if not self.losses:
            self.opening = self.best = loss
            self.usual_weight = weight
            self.spread = 3 * abs(loss) / math.sqrt(weight)  # a guess, until there is a measure
        before = self.losses[: len(self.losses) - self.leapt]
        leapt = len(before) >= _SMOOTHED and loss > max(before) + abs(max(before))
        self.leapt = self.leapt + 1 if leapt and 4 * loss > 3 * self.best + self.opening else 0
        self.losses = [*self.losses[1 - _RECENT :], loss]
        self.largest_norm, self.spikes = max(self.largest_norm, norm), 0
        self.usual_weight += (weight - self.usual_weight) / _RECENT
        recent = sorted(self.losses[-_SMOOTHED:])
        level = recent[len(recent) // 2]
        if level < self.best and len(recent) >= _FEWEST:
            self.best, self.spread = level, recent[3 * len(recent) // 4] - recent[len(recent) // 4]
        self.raised = self.raised + 1 if level > self.bar else 0

    def accept(self, loss: float, norm: float) -> None:
        """The data has become harder, and the model has not become worse."""
        self.losses = [loss] if self.spikes else self.losses[-self.leapt :]
        level = median(self.losses[-_SMOOTHED:])
        self.largest_norm = max(self.largest_norm, norm)
        self.best, self.opening = level, max(self.opening, level)
        self.spikes = self.raised = self.leapt = 0
