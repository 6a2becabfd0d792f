"""Where things go in a chart. The template draws it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from surefoot.report.page.curves import Curve

LEFT, RIGHT, TOP, BOTTOM = 52, 452, 8, 148
_LOG_FROM = 100  # the ratio of the highest value to the lowest


class Tick(NamedTuple):
    at: float
    label: str


class Trace(NamedTuple):
    name: str
    last: str
    line: str
    band: str
    """From the lowest to the highest of the values that a point stands for."""
    dots: list[tuple[float, float]]
    not_finite: list[float]


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Trace]
    levels: list[Tick]


def short(value: float) -> str:
    for size, letter in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if 1e12 > abs(value) >= size:
            return f"{value / size:.3g}{letter}"
    return f"{value:.4g}"


def across(step: float, steps: int) -> float:
    return round(LEFT + (RIGHT - LEFT) * step / max(1, steps), 1)


def step_ticks(steps: int) -> list[Tick]:
    return [Tick(across(s, steps), short(s)) for s in _round_values(0, steps or 1) if s == int(s)]


def marks(curve: Curve, steps: int) -> list[float]:
    """One for each column that has any."""
    return sorted({round(across(bucket.step, steps)) for bucket in curve.buckets})


def chart(title: str, curves: dict[str, Curve], steps: int, from_zero: bool) -> Chart:
    buckets = [bucket for curve in curves.values() for bucket in curve.buckets if bucket.count]
    low = min((bucket.low for bucket in buckets), default=0)
    high = max((bucket.high for bucket in buckets), default=1)
    logarithmic = low > 0 and high >= _LOG_FROM * low and not from_zero
    warp: Callable[[float], float] = math.log10 if logarithmic else float
    bottom, top = min(0, low) if from_zero else warp(low), warp(high)
    if top - bottom <= 1e-9 * abs(top):
        bottom, top = min(0, 2 * top), max(0, 2 * top) or 1

    def up(warped: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (warped - bottom) / (top - bottom), 1)

    levels = [
        Tick(up(level), short(10**level if logarithmic else level))
        for level in _round_values(bottom, top)
        if not logarithmic or level == int(level)
    ]
    traces = [_trace(name, curve, steps, lambda v: up(warp(v))) for name, curve in curves.items()]
    return Chart(title + " (log scale)" * logarithmic, traces, levels)


def _trace(name: str, curve: Curve, steps: int, up: Callable[[float], float]) -> Trace:
    placed = [(across(bucket.step, steps), bucket) for bucket in curve.buckets if bucket.count]
    means = [(x, up(min(max(b.total / b.count, b.low), b.high))) for x, b in placed]
    edges = [(x, up(b.high)) for x, b in placed] + [(x, up(b.low)) for x, b in placed[::-1]]
    band = _points(edges) if any(bucket.low < bucket.high for _, bucket in placed) else ""
    broken = [across(bucket.step, steps) for bucket in curve.buckets if bucket.not_finite]
    return Trace(name, short(curve.last), _points(means), band, means * (len(means) < 30), broken)


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _round_values(low: float, high: float) -> list[float]:
    """At most six, which are multiples of 1, 2 or 5 times a power of ten."""
    least = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
