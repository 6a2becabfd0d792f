"""The ONNX graphs that sherpa-onnx loads, with the names and metadata that it reads."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.exports.onnx_speech import SAMPLE, ZipformerGraph
from surefoot.exports.onnx_trace import trace
from surefoot.exports.sherpa import streaming
from surefoot.tasks.onnx_session import GRAPH
from surefoot.tasks.speech.models.presets import Shape


class _Offline(ZipformerGraph):
    def __init__(self, model: Any, project: Callable[[Tensor], Tensor]) -> None:
        super().__init__(model)
        self._project = project

    def head(self, x: Tensor) -> Tensor:
        return self._project(x)


class _Decoder(nn.Module):
    def __init__(self, transducer: Any) -> None:
        super().__init__()
        self.transducer = transducer

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens: [batch, context]. The search starts from -1, which embeds as zeros."""
        decoder = self.transducer.decoder
        x = decoder.embedding(tokens.clamp(min=0)) * (tokens >= 0)[..., None]
        return self.transducer.tokens(decoder.conv(x.mT)[..., 0].relu())  # type: ignore[no-any-return]


class _Joiner(nn.Module):
    def __init__(self, transducer: Any) -> None:
        super().__init__()
        self.transducer = transducer

    def forward(self, frames: Tensor, tokens: Tensor) -> Tensor:
        return self.transducer.output((frames + tokens).tanh())  # type: ignore[no-any-return]


def write_ctc(model: Any, shape: Shape, folder: Path) -> list[str]:
    def head(x: Tensor) -> Tensor:
        return model.ctc_logits(x).log_softmax(2)  # type: ignore[no-any-return]

    if shape.causal:
        streaming.write(model, shape, head, "log_probs", folder / GRAPH)
    else:
        outputs = {"log_probs": ["N", "frames"], "log_probs_len": ["N"]}
        about = {"model_type": "zipformer2_ctc"}
        trace(_Offline(model, head), _offline_inputs(), outputs, folder, GRAPH, about)
    return [GRAPH]


def write_transducer(model: Any, shape: Shape, folder: Path) -> list[str]:
    head, graphs = model.transducer, ["encoder.onnx", "decoder.onnx", "joiner.onnx"]
    context, (size, width) = head.decoder.context, head.output.weight.shape
    about: dict[str, object] = {"model_type": "zipformer2"}
    if shape.causal:
        streaming.write(model, shape, head.frames.forward, "encoder_out", folder / graphs[0])
    else:
        outputs = {"encoder_out": ["N", "frames"], "encoder_out_lens": ["N"]}
        encoder = _Offline(model, head.frames.forward)
        trace(encoder, _offline_inputs(), outputs, folder, graphs[0], about)
    inputs = {"y": (torch.zeros(3, context, dtype=torch.int64), ["N"])}
    about = {"context_size": context, "vocab_size": size}
    trace(_Decoder(head), inputs, {"decoder_out": ["N"]}, folder, graphs[1], about)
    inputs = {name: (torch.zeros(3, width), ["N"]) for name in ("encoder_out", "decoder_out")}
    trace(_Joiner(head), inputs, {"logit": ["N"]}, folder, graphs[2], {"joiner_dim": width})
    return graphs


def _offline_inputs() -> dict[str, tuple[Tensor, list[str]]]:
    return {"x": (SAMPLE[0], ["N", "T"]), "x_lens": (SAMPLE[1], ["N"])}
