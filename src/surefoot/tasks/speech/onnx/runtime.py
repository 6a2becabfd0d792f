"""Run a CTC model that was exported to ONNX. Needs no torch."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ....errors import BadExample, require
from ...onnx_session import Graph
from ..audio.clip import Clip
from ..audio.decode import Samples, blocks
from ..audio.segment import segment_from_row
from ..features.windowing import fbank_options, windows_in
from ..models.presets import SAMPLE_RATE
from ..search.ctc import ctc_search
from ..text.alignment import Alignment
from ..text.tokenizer import Units


class OnnxRecognizer:
    """Transcribes paths, records and arrays of samples with ONNX Runtime."""

    def __init__(self, spec: dict[str, Any], folder: Path, threads: int) -> None:
        self.graph, self.units = Graph(spec, folder, threads), Units(spec["vocabulary"])
        self.alignment = Alignment(True, None, spec["vocabulary"].get("convolutions"))
        shape = spec["shape"] or {}  # only a graph of the first release needs its mean subtracted
        self._centres = shape.get("centred") and not shape.get("skips_silence")
        self._beam = spec["onnx"]["beam"]

    def predict(self, inputs: list[Any]) -> list[dict[str, Any]]:
        return [self._result(one) for one in inputs]

    def logits(self, samples: Samples) -> Samples:
        """Return logits [frames, units]. There must be enough samples for one frame."""
        values = samples if self.alignment.convolutions else self._filterbank(samples)
        logits, frames = self.graph(values[None], np.array([len(values)], np.int64))
        return logits[0, : frames[0]]

    def centred(self, features: Samples) -> Samples:
        return features - features.mean(0) if self._centres else features

    def _result(self, given: Any) -> dict[str, Any]:
        match given:
            case str() | os.PathLike():
                return self._result({"audio": given})
            case {"audio": str() | os.PathLike() as path}:
                clip = segment_from_row(given, Clip(os.path.abspath(path)))
                return {"audio": clip.source, "text": self._transcribe(blocks(clip, SAMPLE_RATE))}
            case np.ndarray(ndim=1) if given.dtype.kind == "f":
                return {"text": self._transcribe([given.astype(np.float32)])}
        raise BadExample(
            "wrong-type",
            'An input is a path, a record with "audio", or an array of mono floats at '
            f"{SAMPLE_RATE:,} "
            f"Hz. This is {given!r:.60}.",
        )

    def _transcribe(self, sound: Iterable[Samples]) -> str:
        texts, blank = [], self.units.blank
        for window in windows_in(sound):
            if not self.alignment.frames(len(window)):
                continue
            if not np.isfinite(logits := self.logits(window)).all():
                raise FloatingPointError("the encoder's output has NaN or inf")
            texts.append(self.units.decode(ctc_search(blank, self._beam).run(logits)))
        return " ".join(filter(None, texts))

    def _filterbank(self, samples: Samples) -> Samples:
        bank = require("kaldi_native_fbank", "speech", "A filterbank").OnlineFbank(fbank_options())
        bank.accept_waveform(SAMPLE_RATE, samples.tolist())
        bank.input_finished()
        features = np.array([bank.get_frame(n) for n in range(bank.num_frames_ready)], np.float32)
        return self.centred(features)
