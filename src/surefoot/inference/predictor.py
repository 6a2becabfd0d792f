"""A loaded model, ready to predict, and the files to predict on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast, overload

import torch

from surefoot.config.schema import Settings, read_options
from surefoot.data import options
from surefoot.data.formats import renaming
from surefoot.data.formats.predict_inputs import STDIN
from surefoot.errors import GaveUp, InputError
from surefoot.inference.scorer import precision
from surefoot.tasks.base import Task, device_for
from surefoot.tasks.mixins import Streams
from surefoot.tasks.model_folder import SavedModel
from surefoot.utils.tensors import pick_device

Input = str | Mapping[str, Any]
_CHARACTERS_AT_ONCE = 1 << 16
_INPUTS_AT_ONCE = 1024


class Model:
    """A trained model, ready to predict. `surefoot.load` returns one."""

    def __init__(
        self, saved: SavedModel, device: str, dtype: str, columns: Mapping[str, str] | None = None
    ) -> None:
        self._reading = options.ReadOptions().or_columns(columns)
        self._task, self._dtype = saved.task_config.create(), dtype
        self._device = pick_device(device_for(self._task, device))
        self.module = saved.load().to(self._device).eval()
        """The `torch.nn.Module`."""

    @overload
    def predict(self, inputs: Input) -> dict[str, Any]: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, inputs: Iterable[Input]) -> list[dict[str, Any]]: ...
    def predict(self, inputs: Input | Iterable[Input]) -> dict[str, Any] | list[dict[str, Any]]:
        """Return the result for one string or record, or a list of results for several."""
        if isinstance(inputs, str | Mapping):
            return next(self.stream([inputs]))
        return list(self.stream(inputs))

    def stream(self, inputs: Iterable[Input]) -> Iterator[dict[str, Any]]:
        """Yield results in input order, for any number of inputs. A record's `id` is passed on."""
        for batch in _batches(map(self._renamed, inputs)):
            with self._running():
                results = self._task.predict(self.module, batch)
            for given, result in zip(batch, results, strict=True):
                named = not isinstance(given, str) and given.get("id") is not None
                yield {"id": given["id"], **result} if named else result  # type: ignore[index]

    def create_stream(self, sample_rate: int = 16_000) -> Any:
        """Start transcribing live audio, with a streaming speech model."""
        if not isinstance(self._task, Streams):
            raise InputError(
                "create_stream is for a streaming speech model. Use predict or stream."
            )
        return self._task.create_stream(self.module, sample_rate, self._running)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with torch.inference_mode(), precision(self._device, self._dtype):
                yield
        except FloatingPointError as error:
            hint = "Train it again" if self._dtype == "fp32" else "Use dtype fp32"
            raise GaveUp(f"Cannot predict: {error}. {hint}.") from error

    def _renamed(self, given: Input) -> Input:
        """Give a record's columns the names that the task reads."""
        if not (self._reading.columns and isinstance(given, Mapping)):
            return given
        with options.applied(self._reading):
            return cast(Input, renaming.renamed(dict(given)))


@contextmanager
def input_files(
    task: Task,
    source: Path | None,
    settings: Settings,
    report: Callable[[str], object],
    trained_columns: Mapping[str, str] | None = None,
) -> Iterator[list[Path]]:
    """Find the files to predict on, and apply the read settings within the block.

    Each file is first read to its end, so that an unreadable one is refused before any output.
    """
    with options.applied(reading := read_options(settings).or_columns(trained_columns)):
        renaming.check_names(task.build_data_format().column_names())
    with options.applied(replace(reading, columns_required=False)) as notes:  # inputs lack answers
        if source is None or source == Path("-"):
            files = [STDIN]
        elif source.exists() and not source.is_dir():  # it may be a pipe
            files = [source]
        else:
            files = task.build_data_format().find_inputs(str(source))
        for file in filter(Path.is_file, files):
            deque(task.build_data_format().read_inputs(file), maxlen=0)
        reported = len(notes)
        for message in notes:
            report(message)
        yield files
        for message in notes[reported:]:
            report(message)


def _batches(inputs: Iterator[Input]) -> Iterator[list[Input]]:
    while True:
        batch, characters = [], 0
        for given in islice(inputs, _INPUTS_AT_ONCE):
            batch.append(given)
            characters += len(given if isinstance(given, str) else str(given))
            if characters >= _CHARACTERS_AT_ONCE:
                break
        if not batch:
            return
        yield batch
