"""Finding the examples that make a micro-batch fail, in about log2(size) passes each."""

import math
from dataclasses import dataclass, field

import numpy as np

from surefoot.guard.examples import Members
from surefoot.guard.passes import Piece, Runner, Trial

_COMPANIONS = 3
_HOPELESS = 8  # lone failures with not one pass


@dataclass
class Culprits:
    bad: dict[int, Trial] = field(default_factory=dict)
    """Each fails alone, and beside good examples too."""
    groups: list[Members] | None = None
    """If the piece fails only in company: sets of its examples that pass."""
    any_passed: bool = False


def find(runner: Runner, piece: Piece, most: int, proven: bool) -> Culprits:
    """Search a piece that fails in fp32. `proven` says that the model is known to work."""
    return _Search(runner, piece).run(most, proven)


def reason(trial: Trial) -> tuple[str, str]:
    """The code and the words for an example that fails alone."""
    if math.isfinite(trial.loss):
        return (
            "gradient-not-finite",
            f"Its loss is {trial.mean:.4g}, and its gradient is not finite",
        )
    parts = ", ".join(f"{n} is {v}" for n, v in trial.parts.items() if not math.isfinite(v))
    return "loss-not-finite", f"Its loss is {trial.loss}" + (f" ({parts})" if parts else "")


class _Search:
    def __init__(self, runner: Runner, piece: Piece) -> None:
        self._runner, self._piece = runner, piece
        self._passed: list[Members] = []
        self._suspects: dict[int, Trial] = {}

    def run(self, most: int, proven: bool) -> Culprits:
        rest, in_company = self._piece.members, False
        while len(rest) and len(self._suspects) < (most if proven or self._passed else _HOPELESS):
            first = self._first_failure(rest)
            if self._passes(rest[first : first + 1]):
                in_company, self._passed, self._suspects = True, [], {}
                self._separate(self._piece.members)
                break
            rest = rest[first + 1 :]
            if len(rest) and self._passes(rest):
                break
        groups = list(self._passed)
        companions = np.concatenate(groups)[:_COMPANIONS] if groups else None
        bad = {
            member: trial
            for member, trial in self._suspects.items()
            if companions is None or not self._passes(np.sort(np.append(companions, member)))
        }
        return Culprits(bad, groups if in_company or not bad else None, bool(groups))

    def _passes(self, members: Members) -> bool:
        trial = self._runner.probe_exactly(self._piece.only(members))
        if trial.passed:
            self._passed.append(members)
        elif len(members) == 1:
            self._suspects[int(members[0])] = trial
        return trial.passed

    def _first_failure(self, members: Members) -> int:
        """If the first half passes, the second is taken to fail without being run."""
        low, high = 0, len(members)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._passes(members[low:middle]) else (low, middle)
        return low

    def _separate(self, members: Members) -> None:
        for half in np.array_split(members, min(2, len(members))):
            if not self._passes(half) and len(half) > 1:
                self._separate(half)
