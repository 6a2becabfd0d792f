"""Optional abilities of a task. A task has one only if it inherits from the class."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from surefoot.data.corpus import Corpus
    from surefoot.tasks.base import Spec
    from surefoot.tasks.data_format import DataFormat
    from surefoot.tasks.vocab.remap import VocabularyRemap


class HasVocabulary(ABC):
    """A task that builds a vocabulary before its data is cached.

    The vocabulary is stored with the run and the model. It reaches the task as
    `spec["vocabulary"]`, and its data format as `DataFormat.vocabulary`.
    """

    @abstractmethod
    def build_vocabulary(self, train: list[Path], earlier: Spec | None) -> Spec:
        """Return a new run's vocabulary, as JSON. `earlier` is that of the `--init-from` model."""

    def change_vocabulary(self, model: Any, spec: Spec, file: Path, mode: str) -> VocabularyRemap:
        """Give the model the tokens in `file`, in place. `mode` is "merge" or "replace"."""
        raise InputError(f"A {type(self).__name__} model has no vocabulary to update.")


class ListsErrors(ABC):
    """A task that can say what is wrong with each output, for `eval --errors`."""

    @abstractmethod
    def count_with_outputs(
        self, model: Any, batch: Any
    ) -> tuple[Mapping[str, float], Sequence[Any]]:
        """Return what `Task.count` does, and the output of each row that was counted, in order."""

    @abstractmethod
    def describe_error(self, row: Mapping[str, Any], output: Any) -> dict[str, Any] | None:
        """Return what is wrong with a row's output, as JSON, or None if it is right.

        `output` is None for a row that `Task.count_missed` counted, and `row` is as it is there.
        """


class RanksRows(ABC):
    """A task that has a loss for each row, so that the report can list the worst training rows."""

    rank_after_epochs: float = math.inf
    """Rows are ranked at the first evaluation from this epoch on, or else at the last one.

    Lower it for a model that soon memorises its data, wrong labels included.
    """

    @abstractmethod
    def row_losses(self, model: Any, batch: Any) -> Sequence[float]:
        """Return the loss of each row, in order. The model is in eval mode."""


class Calibrates(ABC):
    """A task that fits a part of its spec to the dev set, for the model that is saved."""

    @abstractmethod
    def calibrated(self, spec: Spec, scores: Mapping[str, Any]) -> Spec:
        """Return the spec to store with weights that have these dev scores."""


class Distils(ABC):
    """A task that can also train on data without labels, which a teacher supplies."""

    @abstractmethod
    def unlabelled(self, train: Corpus) -> tuple[list[str], DataFormat] | None:
        """Return the unlabelled files, folders or globs, and a format that labels their rows.

        The format is pickled. None means that this run has no teacher.
        """


class Replays(ABC):
    """A task that keeps what the `--init-from` model knew, if `data.weights` mixes old data in."""

    @abstractmethod
    def replay_defaults(self, train: Corpus, replayed: float, available: float) -> dict[str, Any]:
        """Return the defaults that differ from `Task.defaults`, unless the user set a budget.

        `train` is one epoch. It has `replayed` units, of the `available` in the lesser corpora.
        """

    @abstractmethod
    def for_replay(self, model: Any, earlier: Spec, spec: Spec) -> tuple[Spec, Any]:
        """Return the spec and the model to train. `model` has the earlier model's weights."""


class Streams(ABC):
    """A task whose model may take one input piece by piece, for `Model.create_stream`."""

    @abstractmethod
    def create_stream(
        self, model: Any, sample_rate: int, running: Callable[[], AbstractContextManager[None]]
    ) -> Any:
        """Return the stream, or raise `InputError`. It must call the model within `running`."""


class ImportedWeights(NamedTuple):
    """Another tool's weights, translated for a task."""

    spec: Spec
    """What to build the model from."""
    weights: Mapping[str, Tensor]
    """Named as in that model's state dict."""
    arguments: dict[str, Any]
    """The task's arguments, for the model folder that `ckpt convert` writes."""
    note: str
    """A sentence that tells the user what was recognised."""


class ImportsWeights:
    """A task that can use models that Surefoot did not train. Override either method."""

    def import_weights(
        self, weights: Mapping[str, Tensor], path: Path, spec: Spec | None
    ) -> ImportedWeights | None:
        """Translate another tool's weights, or return None if they are not recognised.

        `spec` is the new run's with `--init-from`, and None in `ckpt convert`.
        """
        return None

    def describe_pretrained(self, name: str) -> Spec | None:
        """Return the spec with which `Task.load` opens a Hugging Face model, if the task can."""
        return None
