"""A series of any length in bounded memory. Its extremes survive, so no spike is averaged away."""

import math
from dataclasses import dataclass

_MOST = 400


@dataclass(slots=True)
class Bucket:
    step: int
    """The last that it holds."""
    low: float = math.inf
    high: float = -math.inf
    total: float = 0
    count: int = 0
    not_finite: int = 0

    def absorb(self, later: "Bucket") -> None:
        self.step = later.step
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        self.total, self.count = self.total + later.total, self.count + later.count
        self.not_finite += later.not_finite


class Curve:
    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self.last = math.nan
        self._width = 1

    def add(self, step: int, value: float) -> None:
        self.last, finite = value, math.isfinite(value)
        self._take(Bucket(step, value, value, value, 1) if finite else Bucket(step, not_finite=1))
        while len(self.buckets) > _MOST:
            narrow, self.buckets, self._width = self.buckets, [], 2 * self._width
            for bucket in narrow:
                self._take(bucket)

    def cut(self, step: int) -> None:
        """The run has gone back to a checkpoint, and will take the later steps again."""
        self.buckets = [bucket for bucket in self.buckets if bucket.step <= step]

    def _take(self, bucket: Bucket) -> None:
        if self.buckets and self.buckets[-1].step // self._width == bucket.step // self._width:
            self.buckets[-1].absorb(bucket)
        else:
            self.buckets.append(bucket)
