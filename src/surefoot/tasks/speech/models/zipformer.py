"""A Zipformer2 encoder with a CTC head, a pruned transducer, or both."""

from typing import Any

from torch import Tensor

from surefoot.tasks.speech.audio.decode import Samples
from surefoot.tasks.speech.collate import Batch, Padded
from surefoot.tasks.speech.features import centring
from surefoot.tasks.speech.models import ctc
from surefoot.tasks.speech.models.forced_alignment import Emission, align_transducer
from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.speech.models.recognizer import SCHEDULE_END, EncoderOutput, Recognizer
from surefoot.tasks.speech.search.base import Search, Tokens
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.search.transducer import Scorer, TransducerSearch
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.speech.transducer.head import Transducer
from surefoot.tasks.speech.zipformer.context import Chunks
from surefoot.tasks.speech.zipformer.encoder import Encoder
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule

_OUTPUTS_OF_LOOKAHEAD = 2


class Zipformer(Recognizer):
    shape: Shape

    def __init__(
        self,
        units: Units,
        alignment: Alignment,
        shape: Shape,
        dropout: float | None,
        trained: bool,
        chunks: Chunks | None,
    ) -> None:
        super().__init__(units, alignment)
        self.encoder, self.shape, self.chunks = Encoder(shape), shape, chunks
        self._dropout, self._trained = dropout, trained
        if alignment.ctc:
            self.ctc = ctc.Head(max(shape.width), len(units.tokens))
        if alignment.prune_range:
            self.transducer = Transducer(shape, len(units.tokens))

    def centred(self, features: Samples) -> Samples:
        return centring.centred(features, self.shape)

    def forward(self, inputs: Padded) -> EncoderOutput:
        """Outside training, a streaming model takes whole chunks and their lookahead."""
        schedule, chunks = None, self.chunks
        if self.training and self._dropout != 0:
            batch_count = SCHEDULE_END if self._trained else self.batch_count
            schedule = TrainingSchedule(batch_count, self._dropout)
            chunks = chunks and Chunks.draw(self.shape.chunk_sizes, schedule)
        x, frames = self.encoder(*inputs, schedule, chunks)
        if chunks and not self.training:
            x, frames = x[:, :-_OUTPUTS_OF_LOOKAHEAD], frames - _OUTPUTS_OF_LOOKAHEAD
        return EncoderOutput(x, frames, schedule)

    def losses(self, encoded: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        x, frames, schedule = encoded
        losses = super().losses(encoded, batch) if self.alignment.ctc else {}
        if size := self.alignment.prune_range:
            from_scratch = self.training and not self._trained
            guidance = min(1, max(0, 2 - self.warmup_fraction)) if from_scratch else 0
            simple, pruned = self.transducer(x, frames, *batch.targets, size, schedule, guidance)
            losses |= {"simple": simple.sum(), "pruned": pruned.sum()}
        return losses

    def ctc_logits(self, x: Tensor, training: bool = False) -> Tensor:
        logits: Tensor = self.ctc(x, training)
        return logits

    def search(self, encoded: EncoderOutput, decoding: Decoding) -> list[Tokens]:
        if decoding.head == "ctc" or decoding.beam > 1:
            return super().search(encoded, decoding)
        empty: list[Tokens] = [()] * len(encoded.x)
        return self._scorer(decoding).greedy(encoded.x, encoded.frames.tolist(), empty)

    def start_search(self, decoding: Decoding) -> Search[Any]:
        if decoding.head == "ctc":
            return super().start_search(decoding)
        return TransducerSearch(self._scorer(decoding), decoding.beam, decoding.bias(self.units))

    def searched(self, x: Tensor, decoding: Decoding) -> Any:
        return super().searched(x, decoding) if decoding.head == "ctc" else x

    def align(self, one: EncoderOutput, tokens: Tokens, head: str) -> list[Emission]:
        if head == "ctc":
            return super().align(one, tokens, head)
        blanks, labels = self.transducer.lattice(one.x[0], tokens).cpu().numpy()
        return align_transducer(blanks, labels[:-1], tokens, self.transducer.monotonic)

    def _scorer(self, decoding: Decoding) -> Scorer:
        assert self.alignment.prune_range
        most = decoding.max_symbols_per_frame or self.alignment.prune_range - 1
        return Scorer(self.transducer, most)
