"""What a frame may see: not the padding, and in a streaming model only some chunks."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule

Lengths = NDArray[np.int64] | Tensor
"""Lengths stay on the CPU, so that reading one never waits for a GPU. Tracing uses a tensor."""

_LEFT_CONTEXTS = 64, 128, 256, None


class Chunks(NamedTuple):
    """A frame attends to its own chunk of `size` frames, and to the `left` frames before that.

    `left` is a whole number of chunks, or None for no limit. The frames are those of 50 Hz.
    """

    size: int
    left: int | None

    @classmethod
    def of(cls, size: int, left: int | None) -> "Chunks":
        return cls(size, None if left is None else size * max(1, left // size))

    @classmethod
    def draw(cls, sizes: list[int | None], schedule: TrainingSchedule) -> "Chunks | None":
        """Return the chunks of one training pass, or None for whole utterances."""
        size, left = schedule.choice(sizes), schedule.choice(_LEFT_CONTEXTS)
        return None if size is None else cls.of(size, left)

    def downsampled(self, factor: int) -> "Chunks":
        return Chunks(self.size // factor, self.left and self.left // factor)


class Cache:
    """What the encoder keeps of a stream between calls. Each call takes whole chunks."""

    def __init__(self, frames: Tensor) -> None:
        self.frames = frames
        """[batch]: the frames at 50 Hz that have been encoded."""
        self.tensors: dict[nn.Module, Tensor] = {}
        """Each module's last inputs, [batch, frames, ...]. They start as zeros."""

    def prepend(self, module: nn.Module, x: Tensor, count: int, ahead: int = 0) -> Tensor:
        """Put the `count` earlier frames before `x`. Its last `ahead` frames will come again."""
        if (earlier := self.tensors.get(module)) is None:
            earlier = x.new_zeros(x.shape[0], count, *x.shape[2:])
        x = torch.cat([earlier, x], 1)
        end = x.shape[1] - ahead
        self.tensors[module] = x[:, end - count : end]
        return x


class Context(NamedTuple):
    """The masks of a batch, at the frame rate of one stack."""

    real: Tensor | None
    """[batch, frames, 1]: whether a frame is part of its utterance. None if all are."""
    bias: Tensor | None
    """For attention: 0 where a query sees a key, and -inf elsewhere. None if all are seen."""
    chunks: Chunks | None = None
    cache: Cache | None = None

    @classmethod
    def of(cls, lengths: Lengths, x: Tensor, chunks: Chunks | None = None) -> "Context":
        """Return the context of whole utterances, which start at the first frame."""
        real, visible = None, None
        if not (isinstance(lengths, np.ndarray) and lengths.min() == x.shape[1]):
            visible = (torch.arange(x.shape[1]) < torch.as_tensor(lengths)[:, None]).to(x.device)
            real, visible = visible[..., None], visible[:, None]
        if chunks:
            in_view = _in_view(x, chunks, 0)[None]
            # A frame of padding must see something too, or its weights would be NaN.
            visible = in_view if real is None else in_view & (real.mT | ~real)
        return cls(real, None if visible is None else _as_bias(visible), chunks)

    @classmethod
    def continuing(cls, x: Tensor, chunks: Chunks, cache: Cache, factor: int) -> "Context":
        """Return the context of a stream's next chunks, in a stack downsampled by `factor`."""
        assert chunks.left
        keys = torch.arange(-chunks.left, x.shape[1], device=x.device)
        heard = keys + (cache.frames // factor)[:, None, None] >= 0
        return cls(None, _as_bias(_in_view(x, chunks, chunks.left) & heard), chunks, cache)

    @property
    def cached(self) -> int:
        """The frames that attention finds in the cache."""
        return self.chunks.left or 0 if self.cache and self.chunks else 0

    def with_cached(self, module: nn.Module, x: Tensor) -> Tensor:
        """Return an attention module's keys or values, after those of the left context."""
        return self.cache.prepend(module, x, self.cached) if self.cache else x


def _in_view(x: Tensor, chunks: Chunks, cached: int) -> Tensor:
    """Return [frames, cached + frames]: whether a query's chunk sees a key's."""
    numbers = torch.arange(cached + x.shape[1], device=x.device) // chunks.size
    behind = numbers[cached:, None] - numbers
    return (behind >= 0) & (behind * chunks.size <= chunks.left) if chunks.left else behind >= 0


def _as_bias(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)[:, None]
