"""Which items of the dataset each batch of a `DataLoader` was made from."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate


class Source(NamedTuple):
    indices: list[Any]
    in_order: bool
    """Whether the collate function is known to leave the items in that order."""


class _Draws:
    """A batch sampler that notes what it draws. Workers make it run ahead of the batches."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.noted = sampler, deque[list[Any]]()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.noted = deque()
        return self._note(iter(self._sampler), self.noted)

    @staticmethod
    def _note(draws: Iterable[Any], noted: deque[list[Any]]) -> Iterator[Any]:
        for indices in draws:
            noted.append(indices := list(indices))
            yield indices


class NotingLoader(DataLoader[Any]):
    """It gives the very batches of the loader that it is a copy of, from the same random draws."""

    sources: deque[Source]
    """Of the batches that it has handed out, oldest first. The consumer takes them off."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        vars(self).update(vars(loader), _iterator=None)
        self._draws, self.sources = _Draws(loader.batch_sampler), deque()

    @property
    def _index_sampler(self) -> _Draws:
        return self._draws

    def __iter__(self) -> Any:
        return self._hand_out(super().__iter__(), self._draws.noted)

    def _hand_out(self, batches: Iterable[Any], noted: deque[list[Any]]) -> Iterator[Any]:
        sources, in_order = deque[Source](), _keeps_order(self.collate_fn)
        for batch in batches:
            sources.append(Source(noted.popleft(), in_order))
            self.sources = sources  # again each time, in case a callback reads the loader too
            yield batch


def noting(loader: Any) -> Any:
    """A `NotingLoader`, or the loader itself if its batches cannot be matched with indices."""
    plain = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if plain and loader.batch_sampler is not None and loader.in_order:
        return NotingLoader(loader)
    return loader


def _keeps_order(collate: Any) -> bool:
    collate = getattr(collate, "data_collator", collate)  # inside what removes unused columns
    home = getattr(collate, "__module__", None)
    return collate is default_collate or home == "transformers.data.data_collator"
