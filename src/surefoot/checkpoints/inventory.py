"""What a folder of checkpoints holds, in the same terms whichever tool wrote it.

Every path is relative to the folder's root. A file that no reader claims is not understood, and
nothing touches it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Role = Literal["latest", "best"]


@dataclass(frozen=True)
class File:
    path: Path
    purpose: str
    """A few words for its owner, such as "optimizer state"."""
    resumes: bool = False
    """Whether training cannot go on without it."""
    serves: bool = False
    """Whether using the model needs it."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    step: int | None
    files: Sequence[File]
    """Those that exist, in the order in which to delete them."""
    roles: Sequence[Role] = ()
    """`latest` is the newest complete one that training can go on from."""
    problem: str | None = None
    """Why it is not complete, as far as that shows without reading the tensors."""
    held: str | None = None
    """Why it must stay though it has no role, such as "it may still be being written"."""
    rank: int | None = None
    """1 for the best score, 2 for the next and so on. None if it has no score."""


class Folder(ABC):
    """A reader for one tool's folders. It changes nothing but in `remove`."""

    kind: str

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first, with the incomplete ones."""

    def other_files(self) -> list[File]:
        """Those that are understood and belong to no one checkpoint, such as logs."""
        return []

    @abstractmethod
    def damage(self, checkpoint: Checkpoint) -> list[str]:
        """Read all of it. Each finding names a file, and none means that it is whole."""

    @abstractmethod
    def weights(self, checkpoint: Checkpoint) -> Mapping[str, Tensor]:
        """The model's tensors without the optimizer's. Each is read only when it is asked for."""

    def rewritten(self, kept: Sequence[Checkpoint]) -> dict[Path, bytes]:
        """The new content of files that point at checkpoints: only at `kept`, by relative paths."""
        return {}

    def exclusive(self) -> AbstractContextManager[None]:
        """Keep a run out while files are deleted, or raise `InputError` if one is in."""
        return nullcontext()

    def remove(self, checkpoint: Checkpoint) -> None:
        """Delete its files, and the folders that this leaves empty."""
        for file in checkpoint.files:
            (self.root / file.path).unlink()
        for parent in sorted({p for f in checkpoint.files for p in f.path.parents[:-1]})[::-1]:
            if not any((self.root / parent).iterdir()):
                (self.root / parent).rmdir()
