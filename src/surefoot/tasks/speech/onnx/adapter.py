"""Wrap an ONNX export as a `Recognizer`, so that `eval` and `predict` run the exported graph."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from surefoot.tasks.base import Spec
from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.collate import Padded
from surefoot.tasks.speech.models.recognizer import EncoderOutput, Recognizer
from surefoot.tasks.speech.onnx.runtime import OnnxRecognizer


class ExportedRecognizer(Recognizer):
    def __init__(self, spec: Spec, folder: Path) -> None:
        exported = OnnxRecognizer(spec, folder, torch.get_num_threads())
        super().__init__(exported.units, exported.alignment)
        self._graph, self._centred = exported.graph, exported.centred

    def centred(self, features: Samples) -> Samples:
        return self._centred(features)

    def forward(self, inputs: Padded) -> EncoderOutput:
        """Run each utterance alone, because padding changes the output of some models."""
        each = zip(inputs.values.cpu().numpy(), inputs.lengths, strict=True)
        encoded = [self._graph(values[None, :n], np.array([n], np.int64)) for values, n in each]
        logits = nn.utils.rnn.pad_sequence([torch.from_numpy(x[0]) for x, _ in encoded], True)
        return EncoderOutput(logits, np.concatenate([frames for _, frames in encoded]))
