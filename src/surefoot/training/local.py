"""`parallel.mode: local`. Each worker trains alone on its share of each batch, round by round."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import nn

from surefoot.events import Event
from surefoot.guard.host import Diverged, OutOfRemedies
from surefoot.parallel.group import Group
from surefoot.training.job import Job
from surefoot.training.lessons import Lessons, learn
from surefoot.training.loop import Loop
from surefoot.training.merging import Merger
from surefoot.training.step import Learner
from surefoot.training.turns import Done, Turn

T = TypeVar("T")


class LocalLearner(Learner):
    """Between rounds all have the same weights. Each keeps its own optimizer and guard."""

    _steps_alone = True

    def __init__(self, job: Job, model: nn.Module, group: Group) -> None:
        super().__init__(job, model, group)
        optimizer = self.optimizer
        self._merger = Merger(optimizer.named, optimizer.tables, group, job.settings.parallel)
        self.outer_state, self._name = self._merger.momentum, job.place.name

    def begin(self) -> None:
        self._merger.anchor()
        self._lessons = Lessons(self)

    def round(self, work: Callable[[], tuple[T, float]]) -> list[T]:
        """Run `work` on each rank, merge by the weight that it returns, and gather the rest."""
        steps, rollbacks = self.kit.steps, len(self.kit.recovery.rollbacks)
        mine: dict[str, Any] = {}
        try:
            mine["result"], mine["weight"] = work()
        except OutOfRemedies as error:  # the others are told at the merge, where they will wait
            mine["failure"] = [isinstance(error, Diverged), str(error)]
        mine["went_back"] = len(self.kit.recovery.rollbacks) > rollbacks
        reports = self.group.gather(mine | {"lessons": self._lessons.tell()})
        for rank, report in enumerate(reports):
            if "failure" in report:
                self._merger.undo()
                self.kit.steps, (diverged, said) = steps, report["failure"]
                raise (Diverged if diverged else OutOfRemedies)(f"{self._name(rank)}. {said}")
        for report in reports:
            learn(self, report["lessons"])
        self._lessons = Lessons(self)
        self._merge([r["weight"] for r in reports], [r["went_back"] for r in reports])
        return [report["result"] for report in reports]

    def verify_alone(self, by_experiment: bool = False) -> bool:
        return super()._verify(by_experiment)

    def _merge(self, weights: list[float], went_back: list[bool]) -> None:
        """A rank that rolled back is left out, unless none is known to be sound."""
        sound = [0 if back else weight for weight, back in zip(weights, went_back, strict=True)]
        shares = sound if any(sound) else [float(back) for back in went_back]
        if any(shares):
            self._merger.merge(shares[self.group.rank] / sum(shares), plainly=not any(sound))

    def _verify(self, by_experiment: bool) -> bool:
        return all(self.round(lambda: (self.verify_alone(by_experiment), 0)))


class LocalLoop(Loop):
    learner: LocalLearner

    def _advance(self) -> None:
        turns = [next(self._turns)]
        while not turns[-1].last and turns[-1].step % self.settings.parallel.local_steps:
            turns.append(next(self._turns))
        reports = self.learner.round(partial(self._train_alone, turns))
        self.stopping = any(report["stop"] for report in reports)
        for rank, report in enumerate(reports):
            for number, entry in report["said"]:
                self._relay(rank, turns[number], [entry])
        for number, turn in enumerate(turns):
            shares = [Done(*done) for report in reports if (done := report["done"][number])]
            self._arrive(turn, shares, reports[0]["elapsed"] / len(turns))
        self._report(reports[0]["scheduled"])

    def _train_alone(self, turns: list[Turn]) -> tuple[dict[str, Any], float]:
        learner, host = self.learner, self.learner.host
        done: list[Done | None] = []
        said: list[tuple[int, Event]] = []
        listener = host.listener
        host.listener = lambda entry: said.append((min(len(done), len(turns) - 1), entry))
        try:
            for turn in turns:
                scheduled = self.task.before_step(learner.model, turn.moment)
                done.append(self._step(turn))
                self.group.on_call()  # a sign of life, so that a round may take any time
            learner.verify_alone()
        finally:
            host.listener = listener
            for _ in turns[len(done) :]:
                self.group.on_call()
        report = {"done": done, "said": said, "scheduled": scheduled}
        report |= {"stop": self.stop_requested(), "elapsed": self._elapsed()}
        return report, sum(one.units for one in done if one)

    def _step(self, turn: Turn) -> Done | None:
        whole, learner = self._watch(turn), self.learner
        share = whole.share_of(np.arange(whole.count), self.group.rank, self.group.size)
        if not len(share):
            learner.kit.steps += 1
            return None
        rows = learner.examples(turn.batch.pool, turn.batch.members[share])
        return Done.of(learner.train_on(rows, turn.factor, [])[0], rows)
