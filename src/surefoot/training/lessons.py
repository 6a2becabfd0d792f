"""What guards that step alone learn, and pass on: bad examples, fp32 modules, lowered rates."""

import threading
from itertools import islice
from typing import Any

from surefoot.guard.ledger import as_id
from surefoot.training.step import Learner

_TURN = threading.Lock()


class Lessons:
    """Between a learner and one listener, who is told of each bad example once."""

    def __init__(self, learner: Learner, known: int | None = None) -> None:
        self._learner = learner
        self._told = len(learner.left_out()) if known is None else known

    def tell(self) -> dict[str, Any]:
        kit, left_out = self._learner.kit, self._learner.left_out()
        with _TURN:
            new = list(islice(reversed(left_out.items()), len(left_out) - self._told))
            self._told = len(left_out)
        return {
            "left_out": new[::-1],
            "in_fp32": kit.runner.precision.in_fp32,
            "rates": [kit.updater.lowering.share, kit.updater.lowering.ceiling],
            "peaks": self._learner.optimizer.peaks,
            "rollbacks": kit.recovery.rollbacks,
        }


def learn(learner: Learner, told: dict[str, Any]) -> None:
    """The more careful of the two prevails, so the order of tellings does not matter."""
    kit, optimizer = learner.kit, learner.optimizer
    with _TURN:
        kit.ledger.quarantined.update((as_id(row), tuple(why)) for row, why in told["left_out"])
    precision, lowering = kit.runner.precision, kit.updater.lowering
    if new := [name for name in told["in_fp32"] if name not in precision.in_fp32]:
        precision.in_fp32 = [*precision.in_fp32, *new]
    lowering.share, lowering.ceiling = map(min, (lowering.share, lowering.ceiling), told["rates"])
    optimizer.peaks = list(map(min, optimizer.peaks, told["peaks"]))
    kit.recovery.rollbacks = max(kit.recovery.rollbacks, told["rollbacks"], key=len)
