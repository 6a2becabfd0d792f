"""`Recognizer`, the interface between the task and a model."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.collate import Batch, Padded
from surefoot.tasks.speech.models import ctc
from surefoot.tasks.speech.models.ctc import Counts
from surefoot.tasks.speech.models.forced_alignment import Emission, align_ctc
from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.speech.search.base import Search, Tokens
from surefoot.tasks.speech.search.ctc import ctc_search
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.speech.zipformer.context import Chunks
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule

SCHEDULE_END = 100_000
"""A batch count past the end of every schedule."""


class EncoderOutput(NamedTuple):
    """The encoder's output for a batch: `x` is [batch, frames, width], and `frames` its lengths."""

    x: Tensor
    frames: Counts
    schedule: TrainingSchedule | None = None


class Recognizer(nn.Module, ABC):
    """A speech recognition model. By default, its encoder's output is the logits of CTC."""

    shape: Shape | None = None
    """A preset's. None for any other model."""
    chunks: Chunks | None = None
    """How a streaming model decodes. None for any other."""

    def __init__(self, units: Units, alignment: Alignment) -> None:
        super().__init__()
        self.units, self.alignment = units, alignment
        self.batch_count: float = SCHEDULE_END
        """The position in the encoder's schedules, like icefall's `batch_count`."""
        self.warmup_fraction = math.inf
        """Progress through the warm-up of the transducer's losses: 1 at its end."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    def centred(self, features: Samples) -> Samples:
        """Return one utterance's filterbanks, less any mean that the model does not take."""
        return features

    @abstractmethod
    def forward(self, inputs: Padded) -> EncoderOutput: ...

    def losses(self, encoded: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        """Return the model's losses by name, each summed over the batch."""
        logits = self.ctc_logits(encoded.x, encoded.schedule is not None)
        tokens, counts = batch.targets.values.to(logits.device), batch.targets.lengths
        losses = {"ctc": ctc.loss(logits, encoded.frames, tokens, counts, self.units.blank)}
        if batch.has_two_views:
            losses["consistency"] = ctc.inconsistency(logits, encoded.frames)
        return losses

    def loss_weight(self, encoded: EncoderOutput, batch: Batch) -> int:
        """Return what the losses are divided by."""
        return int(encoded.frames.sum())

    def ctc_logits(self, x: Tensor, training: bool = False) -> Tensor:
        return x

    def row(self, encoded: EncoderOutput, number: int) -> EncoderOutput:
        """Return one utterance's output, as a batch of one."""
        frames = encoded.frames[number, None]
        return EncoderOutput(encoded.x[number, None, : frames[0]], frames)

    def search(self, encoded: EncoderOutput, decoding: Decoding) -> list[Tokens]:
        """Decode each utterance."""
        rows = zip(encoded.x, encoded.frames, strict=True)
        return [self.start_search(decoding).run(self.searched(x[:n], decoding)) for x, n in rows]

    def start_search(self, decoding: Decoding) -> Search[Any]:
        return ctc_search(self.units.blank, decoding.beam, decoding.bias(self.units))

    def searched(self, x: Tensor, decoding: Decoding) -> Any:
        """Return what the search takes of one utterance's output, [frames, width]."""
        return self.ctc_logits(x).detach().float().cpu().numpy()

    def align(self, one: EncoderOutput, tokens: Tokens, head: str) -> list[Emission]:
        """Return when each token is emitted, in a batch of one."""
        logs = self.ctc_logits(one.x[0]).float().log_softmax(1)
        return align_ctc(logs.cpu().numpy(), tokens, self.units.blank)


def require_finite(x: Tensor) -> None:
    if not x.isfinite().all():
        raise FloatingPointError("the encoder's output has NaN or inf")


def objective(
    losses: dict[str, Tensor],
    encoded: EncoderOutput,
    warmup_fraction: float,
    ctc_weight: float,
    consistency_weight: float,
) -> Tensor:
    """Return the weighted sum of the losses, with the gradient of the attention penalties.

    The pruned loss has a small weight until the simple loss has learned to give good bounds.
    """
    ctc_weight = ctc_weight if "pruned" in losses else 1
    weights = {
        "simple": 1 - warmup_fraction / 2,
        "pruned": 0.1 + 0.9 * warmup_fraction,
        "ctc": ctc_weight,
        "consistency": ctc_weight * consistency_weight * warmup_fraction,
    }
    total = sum(weights.get(name, 1) * part for name, part in losses.items())
    assert isinstance(total, Tensor)
    if encoded.schedule and encoded.schedule.penalties:
        penalty = torch.stack(encoded.schedule.penalties).sum()
        return total + (penalty - penalty.detach())
    return total
