"""Attention for decoding, one token at a time. Reordering the beams copies no key or value."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.tasks.seq2seq.packed.attention import Attention, attend, mask_of
from surefoot.tasks.seq2seq.packed.layout import Layout
from surefoot.utils.cpu_kernels import Floats, array, can_use_kernel
from surefoot.utils.numba_kernels import dot_rows, kernel

_LANES = 16  # torch's softmax is five times slower over fewer values
_FIRST_STEPS = 16  # the cache starts with room for these, and then doubles


class OverPrefix(Attention):
    """Self-attention. Each step's keys are appended to a table, and a row lists its own slots."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._slots = torch.empty(rows, 0, dtype=torch.int64, device=device)
        self._tables: dict[object, Tensor] = {}
        self._used = self.keys_in_view = 0

    def advance(self) -> None:
        """Give each row a slot for its next token."""
        start, self._used = self._used, self._used + len(self._slots)
        new = torch.arange(start, self._used, device=self._slots.device)
        self._slots = torch.cat([self._slots, new[:, None]], 1)
        self.keys_in_view += 1

    def select(self, rows: Tensor) -> None:
        self._slots = self._slots[rows]

    def __call__(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        scale: float,
        rate: float,
    ) -> Tensor:
        keys, values = self._appended(layer, key, value)
        if not (can_use_kernel(query) and can_use_kernel(keys)):
            key, value = (table[self._slots].transpose(1, 2) for table in (keys, values))
            return attend(query[:, :, None], key, value, None, bias, scale)[:, :, 0]
        slots, size, out = self._slots.numpy(), query.shape[2], torch.zeros_like(query)
        scores = query.new_full((*query.shape[:2], max(_LANES, self.keys_in_view)), -torch.inf)
        _scores(array(query, -1, size), array(keys, -1, size), slots, scale, array(scores))
        if bias is not None:
            scores[..., : self.keys_in_view] += bias[:, :, 0]
        _mix(array(scores.softmax(2)), array(values), slots, array(out))
        return out

    def _appended(self, layer: object, key: Tensor, value: Tensor) -> Tensor:
        """Return the layer's keys and values, [2, slots, heads, size], with these added."""
        start, table = self._used - len(key), self._tables.get(layer)
        if table is None or table.shape[1] < self._used:
            room = start + len(key) * max(_FIRST_STEPS, self.keys_in_view)
            self._tables[layer] = key.new_empty(2, room, *key.shape[1:])
            if table is not None:
                self._tables[layer][:, :start] = table[:, :start]
            table = self._tables[layer]
        table[0, start : self._used], table[1, start : self._used] = key, value
        return table


class OverSource(Attention):
    """Attention to the encoder. The beams of a sentence share its keys, which are made once."""

    def __init__(self, source: Layout) -> None:
        self._source, self._mask = source, mask_of(source.real[:, None, None])
        self._cached: dict[object, tuple[Tensor, Tensor]] = {}

    def needs_keys(self, layer: object) -> bool:
        return layer not in self._cached

    def select(self, sentences: Tensor) -> None:
        self._mask = self._mask[sentences]
        for layer, (key, value) in self._cached.items():
            self._cached[layer] = key.index_select(0, sentences), value.index_select(0, sentences)

    def __call__(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        scale: float,
        rate: float,
    ) -> Tensor:
        if self.needs_keys(layer):
            key, value = map(self._source.by_head, (key, value))
            self._cached[layer] = (key * scale).mT.contiguous(), value
        keys, values = self._cached[layer]
        beams = query.unflatten(0, (len(self._mask), -1)).transpose(1, 2)
        with torch.autocast(query.device.type, enabled=False):  # a score may overflow in fp16
            weights = (beams.float() @ keys.float()).add_(self._mask).softmax(3)
        return (weights.to(values.dtype) @ values).transpose(1, 2).flatten(0, 1)  # type: ignore[no-any-return]


@kernel
def _scores(
    query: Floats, keys: Floats, slots: NDArray[np.int64], scale: float, out: Floats
) -> None:
    """query: [rows * heads, size]. keys: [slots * heads, size]. out: [rows, heads, steps]."""
    heads, (rows, steps) = out.shape[1], slots.shape
    for row in range(rows):
        for step in range(steps):
            for head in range(heads):
                product = dot_rows(query, row * heads + head, keys, slots[row, step] * heads + head)
                out[row, head, step] = np.float32(scale) * product


@kernel
def _mix(weights: Floats, values: Floats, slots: NDArray[np.int64], out: Floats) -> None:
    """Add each row's weighted values to `out`: [rows, heads, size]."""
    heads, (rows, steps) = out.shape[1], slots.shape
    for row in range(rows):
        for step in range(steps):
            for head in range(heads):
                weight, slot = weights[row, head, step], slots[row, step]
                for n in range(out.shape[2]):
                    out[row, head, n] += weight * values[slot, head, n]
