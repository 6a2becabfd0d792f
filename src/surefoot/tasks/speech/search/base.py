"""What the searches share. Needs no torch."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar

Tokens = tuple[int, ...]
Score = TypeVar("Score")
BIASED_CANDIDATES = 24
"""The tokens that are tried in a frame when a bias may prefer one that the model does not."""


class Bias(Protocol):
    """Adds to the log-probability of a hypothesis, token by token."""

    @property
    def start(self) -> Hashable: ...

    def step(self, state: Any, token: int) -> tuple[float, Hashable]:
        """Return what the token adds, and the state after it."""

    def end(self, state: Any) -> float:
        """Return what is added if the text ends here."""


class Search(ABC, Generic[Score]):
    """The search of one utterance, which takes its frames in any number of pieces."""

    def __init__(self, empty: Score, context: int, bias: Bias | None = None) -> None:
        """`empty` is the score of no tokens. The next token depends on the last `context`."""
        self.hypotheses: dict[Tokens, Score] = {(): empty}
        """The best is first."""
        self._context, self._bias, self._committed = context, bias, 0
        self._states: dict[Tokens, Hashable] = {(): bias.start} if bias else {}

    @abstractmethod
    def advance(self, frames: Any) -> None: ...

    def best(self) -> Tokens:
        """Return the best tokens so far, since the last `commit`."""
        return next(iter(self.hypotheses))[self._committed :]

    def commit(self, is_end: bool = True) -> Tokens:
        """Return the best tokens, and forget them and their rivals, to keep a stream small."""
        best = next(iter(self.hypotheses))
        if is_end and (bias := self._bias):
            ends = {one: bias.end(self._states[one]) for one in self.hypotheses}
            best = max(ends, key=lambda one: self._log(self.hypotheses[one]) + ends[one])
        found, kept = best[self._committed :], best[-self._context :]
        self.hypotheses, self._committed = {kept: self.hypotheses[best]}, len(kept)
        self._states = {kept: self._states[best]} if self._bias else {}
        return found

    def run(self, frames: Any) -> Tokens:
        """Return the tokens of a whole utterance."""
        self.advance(frames)
        return self.commit()

    def _log(self, score: Any) -> float:
        """Return the log-probability that a hypothesis's score stands for."""
        return float(score)

    def _bonus(self, prefix: Tokens, token: int) -> float:
        if not self._bias:
            return 0
        bonus, self._states[*prefix, token] = self._bias.step(self._states[prefix], token)
        return bonus

    def _pruned(self, candidates: dict[Tokens, Score], beam: int) -> dict[Tokens, Score]:
        """Return the best candidates.

        Unfinished matches of a bias could fill the beam and then all fail. So those that would
        be best if the text ended here are kept too.
        """
        logs = {one: self._log(score) for one, score in candidates.items()}
        kept = heapq.nlargest(beam, logs, logs.__getitem__)
        if bias := self._bias:
            kept += heapq.nlargest(
                beam // 2, logs, lambda one: logs[one] + bias.end(self._states[one])
            )
        return {one: candidates[one] for one in kept}

    def _keep(self, hypotheses: dict[Tokens, Score]) -> None:
        self.hypotheses = hypotheses
        if self._bias:
            self._states = {one: self._states[one] for one in hypotheses}
