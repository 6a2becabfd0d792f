"""The part of a recording that a row names: checked times, and a channel."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from surefoot.errors import BadExample
from surefoot.tasks.speech.clips import Clip


def part_in(row: Mapping[str, Any], whole: Clip) -> Clip:
    """By the native fields."""
    clip = whole._replace(channel=channel_in(row))
    return segment(clip, number_in(row, "start"), number_in(row, "duration"))


def number_in(row: Mapping[str, Any], field: str) -> float | None:
    if (value := row.get(field)) in (None, ""):
        return None
    with suppress(TypeError, ValueError, OverflowError):  # reported below
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return number
    raise BadExample("wrong-type", f'"{field}" must be a number such as 1.5, not {value!r:.60}.')


def channel_in(row: Mapping[str, Any]) -> int | None:
    if (channel := number_in(row, "channel")) is None:
        return None
    if channel < 0 or channel % 1:
        raise BadExample("wrong-type", f'"channel" must be a whole number from 0, not {channel:g}.')
    return int(channel)


def segment(clip: Clip, start: float | None, duration: float | None) -> Clip:
    """A duration of -1 is to the end."""
    start, duration = start or 0, None if duration == -1 else duration
    if not 0 <= start < 1e9 or not (duration is None or 0 < duration < 1e9):
        end = "the end" if duration is None else f"{start + duration:g} s"
        raise BadExample("bad-segment", f"It runs from {start:g} s to {end}. Mend its times.")
    return clip._replace(start=start, duration=duration)
