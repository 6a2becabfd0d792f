"""A batch as the guard sees it: examples that have ids and sizes, and can be run in any subset."""

import copy
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.errors import InputError
from surefoot.protocols import Loss

Members = NDArray[np.int64]
"""Places in a batch."""
LossFunction = Callable[[Any], "Loss | tuple[Tensor, float | Tensor]"]
Split = Callable[[Any, list[int]], Any]

_WAY_OUT = "Pass split=, a function from the batch and a list of positions to a smaller batch."


class Examples:
    """The engine subclasses it to share a batch among workers and to window long examples."""

    shared = False
    """Whether every rank has this same batch, and runs its `share` of it."""
    is_part = False
    micro_batch = math.inf
    """The largest that the user allows."""

    def __init__(
        self,
        batch: Any,
        loss_fn: LossFunction,
        ids: Sequence[Hashable] | Tensor | NDArray[Any] | None = None,
        split: Split | None = None,
    ) -> None:
        self.batch, self._loss_fn, self._split = batch, loss_fn, split
        self.named = ids is not None
        self.count = _count(batch, ids, split)
        self._ids = range(self.count) if ids is None else ids
        if len(self._ids) != self.count:
            raise InputError(
                f"There are {len(self._ids)} ids for {self.count} examples. Give one for each."
            )
        if not isinstance(self._ids, Tensor):
            _plain(next(iter(self._ids), None))  # refused now, and not at the first bad example

    @cached_property
    def ids(self) -> list[Hashable]:
        return [*map(_plain, self._ids.tolist() if isinstance(self._ids, Tensor) else self._ids)]

    @cached_property
    def sizes(self) -> NDArray[np.float64]:
        """What each example is expected to cost: the number of values in it."""
        if self._split:
            return np.ones(self.count)
        if _is_examples(self.batch):
            return np.array([max(1, _values_in(one)) for one in self.batch], float)
        return np.full(self.count, max(1, _values_in(self.batch) / max(1, self.count)))

    def share(self, members: Members) -> Members:
        return members

    def label(self, member: int) -> tuple[Hashable, ...] | None:
        """What tells the user more than its place does, about an example that has no id."""
        return None

    def windows(self, member: int) -> "Examples | None":
        """An example as several smaller ones with its id, where that is possible."""
        return None

    def as_given(self, members: Members) -> bool:
        """Whether these are the whole batch that the host gave, and not a part of one."""
        return not self.is_part and len(members) == self.count == members[-1] + 1 - members[0]

    def loss(self, members: Members) -> Loss:
        return as_loss(self._loss_fn(self._piece(members)))

    def copied(self, members: Members) -> "Examples":
        """Some of the examples, safe from a loader that reuses its tensors."""
        ids = None if self._split is None else range(len(members))
        part = Examples(self._take(members), self._loss_fn, ids, self._split)
        part.is_part = True
        return part

    def _piece(self, members: Members) -> Any:
        batch = self.batch if self.as_given(members) else self._take(members)
        # A loss function may pop from its batch, and the batch may have to run again.
        return copy.copy(batch) if isinstance(batch, MutableMapping) else batch

    def _take(self, members: Members) -> Any:
        if self._split:
            return self._split(self.batch, members.tolist())
        if _is_examples(self.batch):
            return [self.batch[member] for member in members.tolist()]
        return _take_columns(self.batch, members, self.count)


def as_loss(result: object) -> Loss:
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise InputError(
            f"The loss function returned a {type(result).__name__}. Have it return the loss "
            "summed over the batch and the weight to divide it by, such as (loss, len(batch))."
        )
    return Loss(*result)


def _count(batch: Any, ids: Sized | None, split: Split | None) -> int:
    if split and ids is not None:
        return len(ids)
    if _is_examples(batch):
        return len(batch)
    lengths = sorted({len(column) for column in _columns(batch)})
    if len(lengths) == 1:
        return lengths[0]
    if split and isinstance(batch, Sized) and not isinstance(batch, tuple | Mapping):
        return len(batch)
    if split:
        raise InputError("Cannot tell how many examples the batch has. Pass ids= as well.")
    if lengths:
        raise InputError(f"The batch's tensors differ in length: {lengths}. {_WAY_OUT}")
    raise InputError(f"Cannot cut a batch that is a {type(batch).__name__}. {_WAY_OUT}")


def _is_examples(batch: Any) -> bool:
    return isinstance(batch, list) and not any(isinstance(item, Tensor) for item in batch)


def _is_column(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _columns(nest: Any) -> Iterator[Any]:
    if _is_column(nest):
        yield nest
    elif isinstance(nest, Mapping | tuple | list):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _columns(item)


def _take_columns(nest: Any, members: Members, count: int) -> Any:
    if isinstance(nest, Tensor) and nest.ndim:
        return nest.index_select(0, torch.from_numpy(members).to(nest.device, non_blocking=True))
    if _is_column(nest):
        return nest[members]
    if isinstance(nest, Mapping):
        taken = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, item in nest.items():
            taken[key] = _take_columns(item, members, count)
        return taken
    if not isinstance(nest, tuple | list):
        return nest
    if next(_columns(nest), None) is not None:
        return getattr(nest, "_make", type(nest))(_take_columns(i, members, count) for i in nest)
    return [nest[member] for member in members.tolist()] if len(nest) == count else nest


def _values_in(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if isinstance(value, Mapping):
        return sum(map(_values_in, value.values()))
    if isinstance(value, tuple | list):
        return sum(map(_values_in, value))
    return len(value) if isinstance(value, str | bytes) else 1


def _plain(value: Any) -> Hashable:
    """An id in a form that can be stored, and sent to other ranks."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise InputError(f"An id is a {type(value).__name__}. Use numbers, strings or tuples of them.")
