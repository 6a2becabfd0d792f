"""Finding checkpoints that are whole, by reading them, before anything depends on that."""

from collections.abc import Iterable, Sequence

from surefoot.checkpoints.inventory import Checkpoint, Folder, series
from surefoot.checkpoints.keeping import by_score
from surefoot.errors import InputError


class Inspection:
    """Reads a checkpoint at most once, and remembers what was wrong."""

    def __init__(self, folder: Folder, checkpoints: Sequence[Checkpoint]) -> None:
        self._folder, self._checkpoints = folder, checkpoints
        self._findings: dict[str, list[str]] = {}

    @property
    def damage(self) -> list[str]:
        return [finding for findings in self._findings.values() for finding in findings]

    def whole(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.name not in self._findings:
            self._findings[checkpoint.name] = self._folder.damage(checkpoint)
        return not self._findings[checkpoint.name] and not checkpoint.problem

    def first_whole(self, choices: Iterable[Checkpoint]) -> Checkpoint | None:
        return next(filter(self.whole, choices), None)

    def newest(self, undone: str) -> Checkpoint:
        """The one to go on from. In a folder of weights alone, it is the newest of those."""
        regular = series(self._checkpoints)[::-1]
        choices = [one for one in [*regular, *self._checkpoints[::-1]] if one.resumable] or regular
        # An incomplete one after the latest is worth a word, if it is more than a save under way.
        for one in self._checkpoints[self._checkpoints.index(choices[0]) if choices else 0 :]:
            if one.problem:
                self.whole(one)
        if found := self.first_whole(choices):
            return found
        details = f" ({'; '.join(self.damage[:5])})" if self.damage else ""
        raise InputError(
            f"{self._folder.root / self._folder.entry} has no whole checkpoint to go on from"
            f"{details}, so nothing was {undone}. Wait for a save to finish, or restore a copy."
        )

    def best(self) -> Checkpoint | None:
        named = [one for one in self._checkpoints if "best" in one.roles]
        return self.first_whole([*named, *by_score(self._checkpoints)])
