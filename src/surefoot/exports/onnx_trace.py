"""Trace a torch module to an ONNX file with dynamic axes."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.tasks.onnx_session import GRAPH

OPSET = 18
Axes = Sequence[str | None]
"""The names of a tensor's leading axes. Those with a name are dynamic."""


class _Listed(nn.Module):
    """Takes a module's inputs as one list, so that it may have any number of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[Tensor]) -> object:
        return self.module(*inputs)


def trace(
    module: nn.Module,
    inputs: Mapping[str, tuple[Tensor, Axes]],
    outputs: Mapping[str, Axes],
    folder: Path,
    name: str = GRAPH,
    metadata: Mapping[str, object] | None = None,
) -> None:
    """Write `module` to `folder`. `inputs` gives each input's example tensor and dynamic axes."""
    samples, axes = zip(*inputs.values(), strict=True)
    try:
        with torch.no_grad(), quiet():
            program = torch.onnx.export(
                _Listed(module).eval(),
                (list(samples),),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=[[dict.fromkeys(_dynamic(a), torch.export.Dim.AUTO) for a in axes]],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot turn this model into ONNX: {reason:.300} Use --format safetensors."
        ) from error
    assert program
    graph = program.model.graph
    ends = zip([*graph.inputs, *graph.outputs], [*axes, *outputs.values()], strict=True)
    for value, names in ends:
        assert value.shape is not None
        if value.is_graph_input() and any(map(value.shape.is_static, _dynamic(names))):
            raise InputError(
                f"This model's graph would take {value.name} of one size only. "
                "Use --format safetensors."
            )
        value.shape = type(value.shape)([a or b for a, b in zip_longest(names, value.shape)])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with absolute paths
    program.model.metadata_props.update({k: str(v) for k, v in (metadata or {}).items()})
    program.save(folder / name)  # past 2 GB, the weights go into a file beside it


def _dynamic(axes: Axes) -> list[int]:
    return [number for number, name in enumerate(axes) if name]


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the exporter's warnings about its internals. The export is verified afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
