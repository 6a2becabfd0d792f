"""`Task`: subclass it to train a model of your own. docs/tasks.md documents every member."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from surefoot.data.corpus import Corpus
from surefoot.errors import InputError
from surefoot.events import Event
from surefoot.protocols import Example, Loss
from surefoot.tasks.cache_keys import attribute_digests, source_digests
from surefoot.tasks.data_format import DataFormat, RecordFormat
from surefoot.tasks.mixins import HasVocabulary

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

WEIGHTS = "model.safetensors"
INT8 = "int8"
"""The key in the spec of an export that runs in 8 bits."""
SHERPA = "sherpa-onnx"
"""The key in the spec of an export that only sherpa-onnx runs."""
Spec = dict[str, Any]
"""Everything that `Task.build` needs to know about the data, as JSON."""


class Progress(NamedTuple):
    """How far a run has come before a step."""

    progress: float
    """The fraction of the training budget that is used, from 0 to 1."""
    steps: int
    units: float
    """The data trained on so far, in the task's unit."""


class Task(ABC):
    """What to train. Four methods are required: `check`, `build`, `collate` and `loss`.

    A task is created again in each process, so it keeps no state but its arguments.
    """

    unit = "examples"
    """What `Example.size` and `batch.size` count."""
    metric = "loss"
    """The score that picks the best model."""
    lower_is_better: bool | None = None
    """Whether a lower `metric` is better. None means only for "loss"."""
    padded = False
    """Whether `collate` pads, so that a batch should hold examples of similar size."""
    additive: bool | None = None
    """Whether the losses of micro-batches sum to the batch's loss. None has the guard test it."""
    uses_epoch_seed = False
    """Whether training rows get the column `_draw`, a seed for augmentation in this epoch."""
    default_device = "auto"
    """What `device: auto` means for this task."""
    label_field: str | None = None
    """A field of strings, or of lists of strings, whose values are counted in `Corpus.labels`."""
    units_to_score: float | None = None
    """The batch size in evaluation, for a task whose examples are costly."""
    may_change_on_resume: tuple[str, ...] = ()
    """The names of the task's arguments that a resumed run may change."""
    only_for_predict: tuple[str, ...] = ()
    """The names of the arguments that training refuses, since the model would keep them."""

    # Required

    @abstractmethod
    def check(self, record: dict[str, Any]) -> Example:
        """Turn one record of a file into an example, or raise `BadExample`."""

    @abstractmethod
    def build(self, spec: Spec) -> nn.Module:
        """Build the untrained model."""

    @abstractmethod
    def collate(self, model: Any, rows: pa.Table) -> Any:
        """Make a batch. Its tensors, also in tuples, lists and dicts, are moved to the device."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Loss | tuple[Tensor, float | Tensor]:
        """Return the loss summed over the batch, and its divisor, such as the token count."""

    # Data

    def build_data_format(self) -> DataFormat:
        """Return what finds and parses the data files. The default reads JSON and tables."""
        return RecordFormat(self)

    def cache_key(self) -> str:
        """Return a key under which cached rows are reused. By default, the code and attributes."""
        code = source_digests(self, Task)
        return repr((type(self).__qualname__, code, attribute_digests(vars(self))))

    def describe(self, train: Corpus) -> Spec:
        """Return what `build` needs to know about the data. It is stored with the model."""
        return {"labels": sorted(train.labels)}

    def training_windows(self, rows: pa.Table) -> pa.Table:
        """Split each row that is too long to train on into several rows."""
        return rows

    def halves(self, row: pa.Table) -> pa.Table | None:
        """Split one row that does not fit in memory into smaller rows, or return None."""
        return None

    # Training

    def defaults(self, train: Corpus) -> dict[str, Any]:
        """Return values for settings that the user leaves unset, such as {"optim.lr": 0.01}."""
        return {}

    def build_optimizer(
        self, model: Any, lr: float, weight_decay: float
    ) -> Optimizer | Sequence[Optimizer] | None:
        """Return one or more torch optimizers. None uses the built-in one of `optim.name`.

        Give each parameter group its peak learning rate. The schedule scales all groups alike.
        """
        return None

    def trained_in_full(self, model: Any, spec: Spec) -> Sequence[nn.Module]:
        """Return pretrained modules that LoRA should train in full, as it does new ones."""
        return []

    def prepare_model(
        self, model: Any, spec: Spec, train: Corpus, dtype: str
    ) -> tuple[Spec, list[Event]]:
        """Fit the model to its data and precision at each start. Return the spec, and notices."""
        return spec, []

    def before_step(self, model: Any, moment: Progress) -> dict[str, float]:
        """Update whatever is scheduled over the run. Return values to log."""
        return {}

    def units_per_worker(self) -> float | None:
        """Return the smallest batch that is worth a CPU worker of its own. None uses threads."""
        return None

    # Evaluation and prediction

    def count(self, model: Any, batch: Any) -> Mapping[str, float]:
        """Evaluate a batch into counts that sum across batches, including "loss" and "weight"."""
        loss, weight, *_ = self.loss(model, batch)
        return {"loss": float(loss), "weight": float(weight)}

    def count_missed(self, row: Mapping[str, Any]) -> Mapping[str, float] | None:
        """Return the counts of an empty output, for a row that the model cannot run on.

        `row` is its fields, or its `BadExample.reference`. Leave out "loss" and "weight".
        None excludes the row from the scores.
        """
        return None

    def scores(self, counts: Mapping[str, float]) -> dict[str, Any]:
        """Turn summed counts into scores from 0 to 100."""
        return {}

    def check_test_set(self, spec: Spec, data: Corpus) -> list[Event]:
        """Raise `InputError` if this spec's model cannot be scored on `data`. Return notices."""
        return []

    def during_training(self) -> Task:
        """Return the task for all evaluations but the last. It may skip any score but `metric`."""
        return self

    def predict(self, model: Any, inputs: list[Any]) -> list[dict[str, Any]]:
        """Return one JSON object for each input, which is a string or a record."""
        raise InputError(f"{type(self).__name__} cannot predict. Give it a predict method.")

    # Reports

    def samples(self, model: Any, rows: pa.Table) -> list[dict[str, str]]:
        """Return each dev row's "input", "expected" and "predicted" text, for the report."""
        return []

    def embeddings(self, model: Any, train: Corpus, most: int) -> tuple[list[str], Tensor] | None:
        """Return at most `most` words and their vectors, [words, width], for TensorBoard."""
        return None

    def module_statistics(self, model: Any) -> dict[str, dict[str, float]]:
        """Return named numbers for each module, which are logged before each evaluation."""
        return {}

    # Saving, loading and `--init-from`

    def save(self, model: Any, folder: Path) -> None:
        """Write the model's files into `folder`."""
        from safetensors.torch import save_model

        save_model(model, str(folder / WEIGHTS))

    def load(self, spec: Spec, folder: Path) -> nn.Module:
        """Load the model from the files that `save` wrote."""
        from safetensors.torch import load_model

        model = self.build(spec)
        load_model(model, folder / WEIGHTS)
        return model

    def extend(self, earlier: Spec, spec: Spec) -> Spec:
        """Return the spec for a run that starts from a model that has the spec `earlier`."""
        return spec

    def resize(self, name: str, earlier: Tensor, fresh: Tensor) -> Tensor | None:
        """Fit a tensor of the earlier model to the shape of `fresh`. None keeps `fresh`."""
        return None


def new_spec(task: Task, train: Corpus) -> Spec:
    """Return a new run's spec: the task's description of the data, with its vocabulary."""
    spec = task.describe(train)
    return spec | {"vocabulary": train.vocabulary} if isinstance(task, HasVocabulary) else spec


def is_additive(task: Task) -> bool:
    """Return `task.additive`. Where that is None, only a built-in `loss` is additive."""
    if task.additive is None:
        return type(task).loss.__module__.startswith("surefoot.")
    return task.additive


def device_for(task: Task, setting: str) -> str:
    """Resolve the `device` setting with the task's default."""
    return task.default_device if setting == "auto" else setting


def lower_is_better(task: Task) -> bool:
    return task.metric == "loss" if task.lower_is_better is None else task.lower_is_better


def refuse_serving_export(path: Path, spec: Spec) -> None:
    """Raise `InputError` for an ONNX or int8 export, where a command needs a model's weights."""
    if "onnx" in spec or SHERPA in spec:
        raise InputError(f"{path} holds a graph, and no weights. Name the run that it came from.")
    if INT8 in spec:
        raise InputError(f"{path} is an int8 export. Name the run that it came from.")


def all_scores(task: Task, counts: Mapping[str, float]) -> dict[str, Any]:
    """Return the task's scores, with "examples" and "loss", which every task has."""
    loss = counts["loss"] / counts["weight"] if counts.get("weight") else float("nan")
    return {"examples": int(counts["examples"]), "loss": loss, **task.scores(counts)}
