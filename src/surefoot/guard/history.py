"""The last two states in which the model was known to be good, and the way back to them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from surefoot import allocation, machine
from surefoot.guard.passes import Runner
from surefoot.guard.snapshots import InMemory, OnDisk, Snapshots
from surefoot.guard.updates import Updater
from surefoot.parallel.group import Group

_HELD = 2  # the slot for the present weights, while older ones are tried
_SMALL, _FEW = 8 << 20, 64  # bytes and tensors of weights that cost next to nothing to copy
_LARGE = 100 << 20  # bytes of weights whose snapshot can take as long as a step
_SHARE_OF_MEMORY = 0.25


class _Shape(NamedTuple):
    size: torch.Size
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Snapshot:
    slot: int
    step: int
    rate: float
    """That of the step before it."""
    weight_norm: float
    notes: Any
    """The guard's own state at the time."""
    layout: list[list[tuple[Tensor, list[Any], Any]]]
    """For each optimizer and parameter, its state with a `_Shape` in place of each tensor."""


class History:
    """Every rank makes the same calls. Only rank 0 stores tensors, and it sends them back."""

    def __init__(
        self, runner: Runner, updater: Updater, group: Group, store: Snapshots | None
    ) -> None:
        self._runner, self._updater, self._group, self._store = runner, updater, group, store
        self._kept: list[Snapshot] = []
        self._unwritten: set[int] = set()
        self._since = 0
        self._weights: dict[int, Tensor] = {}
        """Every parameter that has been trained. A slot holds these, buffers, then the rest."""
        sizes = [parameter.nbytes for parameter in updater.parameters()]
        self._interval = 16 if sum(sizes) < _SMALL and len(sizes) <= _FEW else 64
        self._shortest = self._interval if sum(sizes) > _LARGE else 4

    @property
    def newest(self) -> Snapshot | None:
        return self._kept[-1] if self._kept else None

    def cover(self, parameters: list[Tensor]) -> None:
        """A snapshot from before a parameter was unfrozen could not mend it, and is dropped."""
        if not all(map(self._weights.__contains__, map(id, parameters))):
            self._weights |= {id(parameter): parameter for parameter in parameters}
            self.forget()

    def due(self, step: int) -> bool:
        """Often at first, when a run is most likely to diverge and has least to lose."""
        if not self._kept or self._updater.leaps():
            return True
        last = self._kept[-1].step
        gaps = self._shortest, min(last, self._interval), min(last // 16, 500)
        return step - self._since >= max(gaps)

    def keep(self, step: int, weight_norm: float, notes: Any) -> Exception | None:
        """Take a snapshot in place of the older one. Returns what stopped it from being stored."""
        slot = 1 - self._kept[-1].slot if self._kept else 0
        tensors, layout = self._model(), []
        for optimizer in self._updater.optimizers:
            states = [(key, *tree_flatten(state)) for key, state in optimizer.state.items()]
            tensors += [leaf for _, leaves, _ in states for leaf in leaves if _is_stored(leaf)]
            layout.append([(key, [*map(_outline, leaves)], tree) for key, leaves, tree in states])
        rate = self._updater.last_rate or self._updater.rate()
        snapshot = Snapshot(slot, step, rate, weight_norm, copy.deepcopy(notes), layout)
        self._kept, self._since = [*self._kept[-1:], snapshot], step
        return self._write(slot, tensors)

    def usable(self) -> list[Snapshot]:
        """Oldest first."""
        unwritten = self._group.gather(sorted(self._unwritten))[0]
        return [snapshot for snapshot in self._kept if snapshot.slot not in unwritten]

    def losses(self, measure: Callable[[], float]) -> list[tuple[float, Snapshot]]:
        """`measure` under the weights of each snapshot. The model is left as it was."""
        present = self._model()
        failed = self._group.gather(self._write(_HELD, present) is not None)[0]
        found = []
        for snapshot in [] if failed else self.usable():
            self._read(snapshot.slot, present)
            try:
                found.append((measure(), snapshot))
            finally:
                self._read(_HELD, present)
        if self._store:
            self._store.drop(_HELD)
        return found

    def restore(self, snapshot: Snapshot, step: int) -> Any:
        """Returns its notes."""
        tensors = self._model()
        for optimizer, states in zip(self._updater.optimizers, snapshot.layout, strict=True):
            optimizer.state.clear()
            for key, outlines, tree in states:
                leaves = [*map(_fill, outlines)]
                tensors += filter(_is_stored, leaves)
                optimizer.state[key] = tree_unflatten(leaves, tree)
        self._read(snapshot.slot, tensors)
        self._kept = [kept for kept in self._kept if kept.step <= snapshot.step]
        self._since = step
        return copy.deepcopy(snapshot.notes)

    def use(self, store: Snapshots) -> None:
        self._store, self._kept = store, []

    def forget(self) -> None:
        self._kept = []

    def release(self) -> None:
        """Forget them, and give back the memory or disk that they take."""
        if self._store:
            for slot in range(_HELD):
                self._store.drop(slot)
        self.forget()

    def _model(self) -> list[Tensor]:
        return [*self._weights.values(), *self._runner.buffers()]

    def _write(self, slot: int, tensors: list[Tensor]) -> Exception | None:
        if not self._group.leads:
            return None
        if self._store is None:  # two copies, each with two moments beside every weight
            room = self._runner.memory_limit or machine.memory()
            small = 6 * sum(t.nbytes for t in self._runner.parameters) < _SHARE_OF_MEMORY * room
            self._store = InMemory() if small else OnDisk()
        try:
            self._store.write(slot, tensors)
        except Exception as error:
            if not isinstance(error, OSError) and not allocation.is_allocation_failure(error):
                raise
            self._store.drop(slot)
            self._unwritten.add(slot)
            return error.with_traceback(None)
        self._unwritten.discard(slot)
        return None

    def _read(self, slot: int, tensors: list[Tensor]) -> None:
        if self._group.leads and self._store:
            self._store.read(slot, tensors)
        self._group.follow_leader(tensors)


def _is_stored(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided


def _outline(leaf: Any) -> Any:
    return _Shape(leaf.shape, leaf.dtype, leaf.device) if _is_stored(leaf) else copy.deepcopy(leaf)


def _fill(outline: Any) -> Any:
    if isinstance(outline, _Shape):
        return torch.empty(outline.size, dtype=outline.dtype, device=outline.device)
    return copy.deepcopy(outline)
