"""A host's batch as the guard sees it. The host's loss is a mean, and the guard needs a sum."""

from collections.abc import Callable, Hashable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surefoot.errors import InputError
from surefoot.guard.examples import Examples, Members, Split
from surefoot.integrations.indices import Source
from surefoot.protocols import Loss

Run = Callable[..., Loss]
"""From a piece of a batch, and the rows that it has of it, to the summed loss."""

_IGNORED = -100  # the label that torch's losses pass over


class Place(NamedTuple):
    """Where an example was seen. Rows and batches count from 0, and batches within the step."""

    item: int | str | None
    in_order: bool
    row: int
    batch: int
    rank: int | None

    def __str__(self) -> str:
        if self.item is not None and self.in_order:
            return f"Dataset item {self.item}"
        rank = "" if self.rank is None else f" on rank {self.rank}"
        guess = f" (dataset item {self.item}, unless the collate function reorders)"
        return f"Row {self.row} of batch {self.batch}{rank}{'' if self.item is None else guess}"


class Batch(Examples):
    """It has no ids, so an exclusion lasts one step.

    An index is not safe to quarantine: a collate function may sort its rows, and a dataset may
    give something else for that index in the next epoch.
    """

    number: int = 0
    rank: int | None = None

    def __init__(self, batch: Any, run: Run, source: Source | None, split: Split | None) -> None:
        places = range(len(source.indices)) if split and source else None
        try:
            super().__init__(batch, run, places, split)
        except InputError as error:
            way_out = (
                "Draw it from a plain DataLoader over an indexed dataset, which can."
                if split
                else 'Pass guard={"split": f}, where f(batch, positions) returns a smaller batch.'
            )
            raise InputError(f"{str(error).partition(' Pass ')[0]} {way_out}") from None
        self.named, self._run = False, run
        self._source = source if source and len(source.indices) == self.count else None

    def loss(self, members: Members) -> Loss:
        return self._run(self._piece(members), members)

    def copied(self, members: Members) -> "Batch":
        part = Batch(self._take(members), self._run, Source([*members], False), self._split)
        part.is_part = True
        return part

    def label(self, member: int) -> tuple[Hashable, ...]:
        if not self._source:
            return Place(None, False, member, self.number, self.rank)
        index = self._source.indices[member]
        item = int(index) if isinstance(index, Integral | Tensor) else str(index)
        return Place(item, self._source.in_order, member, self.number, self.rank)


def usual_weight(batch: Any, rows: int) -> float:
    """The number of labels, if the batch has them as transformers does, or else of rows."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return int(labels.ne(_IGNORED).sum())
    return rows


def summed(mean: Tensor | None, weight: float) -> Loss:
    """A mean over nothing is NaN, through no fault of the data or the model."""
    if mean is None or not weight:
        return Loss(torch.zeros(()), 0)
    if mean.numel() != 1:
        raise InputError(f"The loss has shape {tuple(mean.shape)}. Return its mean.")
    wide = torch.promote_types(mean.dtype, torch.float32)
    return Loss(mean.reshape(()).to(wide) * weight, weight)
