"""The command of any rank but 0. It writes no log, and ends as the run does."""

import time
from typing import Any

from surefoot.errors import GaveUp, Stopped
from surefoot.parallel.places import Place
from surefoot.processes import Crew, Deferred, HelperLost, on_stop_signal
from surefoot.training.settings import Settings

_FOLLOW = Deferred("surefoot.training.following", "follow")
_LINGER = 4  # a launcher kills every rank once one fails, and rank 0 has a summary to write


def follow(given: Settings, place: Place) -> dict[str, Any]:
    signals: list[int] = []
    name = place.name(place.rank)
    try:
        with (
            Crew(1, given.parallel.threads or place.cores(), lambda _: name) as crew,
            on_stop_signal(signals.append),
        ):
            crew.call(0, _FOLLOW, given, place)
            training = False
            while not (message := crew.receive(timeout=0.1)) or message.kind != "result":
                training |= message is not None
                if signals and not training:
                    raise Stopped(signals[0])  # there is nothing to save yet
                if signals:
                    crew.stop(signals.pop())
    except Exception as error:
        time.sleep(_LINGER * (place.launcher != "parallel.role"))
        if isinstance(error, HelperLost):
            raise GaveUp(f"{error} The same command goes on from the last save.") from error
        raise
    return {"status": "finished", "rank": place.rank}
