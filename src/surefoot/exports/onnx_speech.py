"""Export a speech model's encoder and CTC head to ONNX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.exports.onnx_trace import trace
from surefoot.exports.result import ExportResult, check_agreement
from surefoot.tasks import onnx_session
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.collate import Padded, pad
from surefoot.tasks.speech.features.centring import SILENT
from surefoot.tasks.speech.features.chunk_inputs import whole_chunks
from surefoot.tasks.speech.features.fbank import filterbank
from surefoot.tasks.speech.models.presets import MEL_BINS, SAMPLE_RATE
from surefoot.tasks.speech.onnx.runtime import OnnxRecognizer
from surefoot.tasks.speech.whisper import units as whisper

_PROBE_SECONDS = 0.1, 0.77, 4.3
SAMPLE = torch.zeros(2, 301, MEL_BINS), torch.tensor([301, 200])
"""The filterbanks and lengths to trace a Zipformer with."""


class ZipformerGraph(nn.Module):
    """Plain filterbanks to logits. Any mean is subtracted here, since no other runtime would."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.model.shape.centred:
            features = self._centred(features, lengths)
        x, frames = self.model.encoder(features, lengths, None)
        return self.head(x), frames

    def _centred(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Do as `centring.centred` does, to each utterance of a padded batch."""
        heard = real = (torch.arange(features.shape[1]) < lengths[:, None])[..., None]
        if self.model.shape.skips_silence:
            heard = real & (features.amax(2, True) > SILENT)
            heard = heard | (real & (heard.sum(1, True) == 0))
            quietest = features.masked_fill(~heard, torch.inf).amin(1, True)
            features = torch.where(heard, features, quietest)
        return features - (features * heard).sum(1, True) / heard.sum(1, True)

    def head(self, x: Tensor) -> Tensor:
        return self.model.ctc(x, False)  # type: ignore[no-any-return]


class _Wav2Vec2(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.network, self._extractor = model.network, model.extractor
        self._convolutions = model.alignment.convolutions

    def forward(self, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        valid = torch.arange(samples.shape[1]) < lengths[:, None]
        if self._extractor.do_normalize:
            samples = (samples - samples.sum(1, True) / lengths[:, None]) * valid
            samples = samples / (samples.square().sum(1, True) / lengths[:, None] + 1e-7).sqrt()
        mask = valid.long() if self._extractor.return_attention_mask else None
        for kernel, stride in self._convolutions:
            lengths = (lengths - kernel) // stride + 1
        return self.network(samples, attention_mask=mask).logits, lengths


def write(saved: SavedModel, folder: Path) -> ExportResult:
    """Write the graph, and check that ONNX Runtime's logits agree with the model's."""
    arguments, notes = dict(saved.task_config.arguments), []
    if whisper.KEY in saved.spec["vocabulary"]:
        raise InputError("ONNX is for a CTC head, and Whisper has none. Use --format safetensors.")
    if (saved.spec["shape"] or {}).get("causal"):
        raise InputError("This model streams. For its ONNX graphs, use --format sherpa-onnx.")
    if (loss := arguments.get("loss")) == "transducer":
        raise InputError(
            "This model has only a transducer, and ONNX is for a CTC head. "
            "Use --format safetensors or sherpa-onnx. Or train with options.loss=both."
        )
    if loss == "both" and arguments.get("head") != "ctc":
        notes = [
            "This is the CTC head. To compare: surefoot predict MODEL INPUT --set options.head=ctc"
        ]
    model: Any = saved.load().eval()
    if saved.spec["shape"]:
        module, name, axis, sample = ZipformerGraph, "features", "filterbank_frames", SAMPLE
    else:
        module, name, axis = _Wav2Vec2, "samples", "length"  # type: ignore[assignment]
        sample = torch.zeros(2, SAMPLE_RATE), torch.tensor([SAMPLE_RATE, SAMPLE_RATE // 2])
    inputs = {name: (sample[0], ["batch", axis]), "lengths": (sample[1], ["batch"])}
    trace(module(model), inputs, {"logits": ["batch", "longest"], "frames": ["batch"]}, folder)

    beam = arguments.get("beam") or 1
    spec = saved.spec | {"onnx": {"format": onnx_session.FORMAT, "beam": beam}}
    exported = OnnxRecognizer(spec, folder, torch.get_num_threads())
    difference = check_agreement(
        _probe_logits(model, exported, bool(spec["shape"])), "ONNX Runtime"
    )
    arguments |= {"loss": "ctc", "head": "ctc"}
    about = {"task": "speech", "arguments": arguments, "spec": spec}
    return ExportResult(about, notes, difference, _requirements(saved))


def _requirements(saved: SavedModel) -> list[str]:
    features = ["kaldi-native-fbank>=1.21"] if saved.spec["shape"] else []
    subwords = ["sentencepiece>=0.2"] if saved.spec["vocabulary"].get("sentencepiece") else []
    return ["av>=18", "soundfile>=0.12", "soxr>=0.4", *features, *subwords]


def probes() -> Iterator[Samples]:
    """Yield noisy chirps of several lengths. The last is muted for a while."""
    for seconds in _PROBE_SECONDS:
        time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
        noise = np.random.default_rng(0).normal(0, 0.02, len(time))
        yield ((0.3 * np.sin(2000 * time**2) + noise) * (abs(time - 2) > 0.5)).astype(np.float32)


def model_input(zipformer: Any, samples: Samples) -> Padded:
    if zipformer.chunks:
        return pad([whole_chunks(samples, zipformer.chunks.size)])
    return pad([zipformer.centred(filterbank(samples))])


@torch.no_grad()
def _probe_logits(
    model: Any, exported: OnnxRecognizer, is_zipformer: bool
) -> Iterator[tuple[Samples, Samples]]:
    """Yield the model's and the export's logits for each probe."""
    for samples in probes():
        x = model(model_input(model, samples) if is_zipformer else pad([samples])).x
        yield (model.ctc(x, False) if is_zipformer else x)[0].numpy(), exported.logits(samples)
