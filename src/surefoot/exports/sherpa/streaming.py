"""The graph of a streaming encoder: it takes a chunk and the cache, and gives a new cache too."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.errors import InputError
from surefoot.exports.onnx_trace import Axes, trace
from surefoot.tasks.speech.features.chunk_inputs import needed
from surefoot.tasks.speech.models.presets import MEL_BINS, Shape
from surefoot.tasks.speech.zipformer.context import Cache

_BATCH = 5  # to trace with
_EMBED_STATES = 128, 3, 19  # channels, frames and bins. sherpa-onnx fixes them for every model


class _State(NamedTuple):
    """One tensor of the cache, in the layout of sherpa-onnx."""

    name: str
    module: nn.Module
    sizes: tuple[int, ...]
    batch_axis: int
    to_ours: Callable[[Tensor], Tensor]
    to_theirs: Callable[[Tensor], Tensor]

    @property
    def axes(self) -> Axes:
        return [None] * self.batch_axis + ["N"]


class _Graph(nn.Module):
    def __init__(self, model: Any, head: Callable[[Tensor], Tensor], states: list[_State]) -> None:
        super().__init__()
        self.model, self._head, self._states = model, head, states

    def forward(self, x: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        cache = Cache(given[-1])
        for state, tensor in zip(self._states, given[:-1], strict=True):
            cache.tensors[state.module] = state.to_ours(tensor)
        lengths = torch.full_like(cache.frames, x.shape[1])
        x, _ = self.model.encoder(x, lengths, None, self.model.chunks, cache)
        states = (state.to_theirs(cache.tensors[state.module]) for state in self._states)
        return self._head(x), *states, cache.frames


def write(
    model: Any, shape: Shape, head: Callable[[Tensor], Tensor], output: str, path: Path
) -> None:
    """`head` makes the first output, which is named `output`, from the encoder's."""
    (size, left), states = model.chunks, [*_layer_states(model, shape), _embed_state(model, shape)]
    inputs: dict[str, tuple[Tensor, Axes]] = {
        "x": (torch.zeros(_BATCH, needed(1, size), MEL_BINS), ["N"]),
        **{state.name: (torch.zeros(state.sizes), state.axes) for state in states},
        "processed_lens": (torch.zeros(_BATCH, dtype=torch.int64), ["N"]),
    }
    outputs = {output if name == "x" else f"new_{name}": axes for name, (_, axes) in inputs.items()}
    by_stack = {
        "num_encoder_layers": shape.layers,
        "encoder_dims": shape.width,
        "cnn_module_kernels": shape.kernel,
        "left_context_len": [left // factor for factor in shape.downsampling],
        "query_head_dims": shape.query,
        "value_head_dims": shape.value,
        "num_heads": shape.heads,
    }
    about = {name: ",".join(map(str, one[: len(shape.layers)])) for name, one in by_stack.items()}
    fixed = {"model_type": "zipformer2", "T": needed(1, size), "decode_chunk_len": 2 * size}
    trace(_Graph(model, head, states), inputs, outputs, path.parent, path.name, about | fixed)


def _layer_states(model: Any, shape: Shape) -> Iterator[_State]:
    layers = ((n, layer) for n, stack in enumerate(model.encoder.stacks) for layer in stack.layers)
    for number, (stack, layer) in enumerate(layers):
        left, width = model.chunks.left // shape.downsampling[stack], shape.width[stack]
        keys, values = (shape.heads[stack] * one[stack] for one in (shape.query, shape.value))
        halves = list(enumerate((layer.first, layer.second), 1))
        yield _State(f"cached_key_{number}", layer.weights, (left, _BATCH, keys), 1, _swap, _swap)
        sizes: tuple[int, ...] = 1, _BATCH, left, 3 * width // 4
        name = f"cached_nonlin_attn_{number}"
        yield _State(name, layer.nonlinear, sizes, 1, lambda x: x[0], lambda x: x[None])
        for n, half in halves:
            sizes = left, _BATCH, values
            yield _State(f"cached_val{n}_{number}", half.attention, sizes, 1, _swap, _swap)
        for n, half in halves:
            name, sizes = f"cached_conv{n}_{number}", (_BATCH, width, shape.kernel[stack] // 2)
            module = half.convolution.depthwise
            yield _State(
                name, module, sizes, 0, lambda x: x.mT[:, :, None], lambda x: x[:, :, 0].mT
            )


def _embed_state(model: Any, shape: Shape) -> _State:
    """A narrower model leaves the other channels at zero."""
    if (spare := _EMBED_STATES[0] - (channels := shape.channels[-1])) < 0:
        raise InputError(
            f"This model's front end has {channels} channels, and sherpa-onnx keeps a state for "
            f"{_EMBED_STATES[0]}. Use --format safetensors."
        )
    return _State(
        "embed_states",
        model.encoder.subsampling.convnext,
        (_BATCH, *_EMBED_STATES),
        0,
        lambda x: x[:, :channels].permute(0, 2, 3, 1),
        lambda x: functional.pad(x, (0, spare)).permute(0, 3, 1, 2),
    )


def _swap(x: Tensor) -> Tensor:
    return x.transpose(0, 1)
