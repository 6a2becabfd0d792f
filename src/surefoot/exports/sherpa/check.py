"""Run an export in sherpa-onnx itself, and compare its tokens with the model's."""

import shutil
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import sherpa_onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from surefoot.errors import InputError
from surefoot.exports.onnx_speech import model_input, probes
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.features.chunk_inputs import tail
from surefoot.tasks.speech.models.presets import SAMPLE_RATE
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.text.alignment import HOP
from surefoot.tasks.vocab.files import SPACE
from surefoot.utils.files import delete

TOKENS = "tokens.txt"
_MIN_AGREEMENT = 0.9  # of the tokens. The probes are noise, so some are near ties
_SUPPRESSED = -1e4


def run(model: Any, folder: Path, graphs: list[str]) -> None:
    """Raise `InputError` unless the finished graphs run."""
    try:
        loaded = _recognizer(folder, graphs, bool(model.chunks))
        for samples in probes():
            _their_tokens(loaded, samples, model)
    except RuntimeError as error:
        raise InputError(
            f"sherpa-onnx cannot run this export: {error!s:.300}. Nothing was written. "
            "Use --dtype fp32."
        ) from error


def _recognizer(folder: Path, graphs: list[str], streams: bool) -> Any:
    paths, tokens = [str(folder / name) for name in graphs], str(folder / TOKENS)
    if streams:
        kind = sherpa_onnx.OnlineRecognizer
        create = kind.from_transducer if paths[1:] else kind.from_zipformer2_ctc
        return create(tokens, *paths, num_threads=1)
    kind = sherpa_onnx.OfflineRecognizer
    return (kind.from_transducer if paths[1:] else kind.from_zipformer_ctc)(*paths, tokens)


def compare_tokens(model: Any, folder: Path, graphs: list[str], names: list[str]) -> None:
    """Compare the tokens of both searches, on a copy that may not emit blanks.

    A trained model hears nothing in the probes, and empty transcripts would always agree.
    """
    hidden = [n for n, name in enumerate(names) if not n or name.lstrip(SPACE).startswith("<")]
    bias = np.zeros(len(names), np.float32)
    bias[hidden] = _SUPPRESSED
    (trial := folder / ".trial").mkdir()
    for name in (*graphs[:-1], TOKENS):
        shutil.copyfile(folder / name, trial / name)
    onnx.save(_with_bias(onnx.load(folder / graphs[-1]), bias), trial / graphs[-1])
    loaded, ours, theirs = _recognizer(trial, graphs, bool(model.chunks)), list[str](), list[str]()
    for samples, tokens in _greedy(model, len(graphs) == 1, torch.from_numpy(bias)):
        theirs += [name.strip(f" {SPACE}") for name in _their_tokens(loaded, samples, model)]
        ours += [names[token].strip(SPACE) for token in tokens]
    del loaded
    delete(trial)
    if (same := SequenceMatcher(None, ours, theirs, autojunk=False).ratio()) < _MIN_AGREEMENT:
        raise InputError(
            f"sherpa-onnx does not transcribe as this model does: only {same:.0%} of the tokens "
            "agree. Nothing was written. Use --format safetensors."
        )


def _their_tokens(loaded: Any, samples: Samples, model: Any) -> list[str]:
    stream = loaded.create_stream()
    stream.accept_waveform(SAMPLE_RATE, samples)
    if not model.chunks:
        loaded.decode_stream(stream)
        return list(stream.result.tokens)
    stream.accept_waveform(SAMPLE_RATE, np.zeros(tail(model.chunks.size) * HOP, np.float32))
    stream.input_finished()
    while loaded.is_ready(stream):
        loaded.decode_stream(stream)
    return list(loaded.tokens(stream))


def _with_bias(graph: Any, bias: Any) -> Any:
    """Add `bias` to the graph's first output."""
    output = graph.graph.output[0]
    graph.graph.initializer.append(numpy_helper.from_array(bias, "trial_bias"))
    graph.graph.node.append(onnx.helper.make_node("Add", [output.name, "trial_bias"], ["biased"]))
    output.name = "biased"
    return graph


@torch.no_grad()
def _greedy(model: Any, is_ctc: bool, bias: Tensor) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yield each probe with its tokens, when `bias` is added to the logits."""
    layer = (model.ctc if is_ctc else model.transducer).output
    with layer.register_forward_hook(lambda _, __, logits: logits + bias):
        for samples in probes():
            if not (encoded := model(model_input(model, samples))).x.isfinite().all():
                raise InputError("The model's scores have NaN or inf. Export another, or retrain.")
            yield (
                samples,
                model.search(encoded, Decoding("ctc" if is_ctc else "transducer", 1, 1))[0],
            )
