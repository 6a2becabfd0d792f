"""Building the `Recognizer` that a spec describes. Only that imports torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from surefoot.errors import InputError
from surefoot.tasks.base import Spec
from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.speech.whisper import fitting
from surefoot.tasks.speech.whisper import units as whisper

if TYPE_CHECKING:
    from surefoot.tasks.speech.models.recognizer import Recognizer
    from surefoot.tasks.speech.zipformer.context import Chunks

_FRAME_MS, _CHUNK_MS, _LEFT_CONTEXT_MS = 20, 320, 2560


@dataclass(frozen=True)
class Factory:
    """Holds the task's options that a model is built with."""

    alignment: Alignment
    masks: bool
    prompt: whisper.Prompt
    chunk_ms: int | None
    left_context_ms: int | None

    def create(self, spec: Spec, source: str, new_head: bool) -> Recognizer:
        self.refuse_foreign_options(spec)
        vocabulary = spec["vocabulary"]
        alignment = self.alignment.for_vocabulary(vocabulary)
        if whisper.KEY in vocabulary:
            from surefoot.tasks.speech.whisper.model import Whisper

            units = whisper.WhisperUnits(vocabulary | {"source": source}, Path(source), self.prompt)
            prompted = Whisper(units, alignment, source, spec["dropout"])
            prompted.allow(*spec.get(fitting.ALLOWED, ((), ())))
            return prompted
        if spec["shape"]:
            from surefoot.tasks.speech.models.zipformer import Zipformer

            shape, is_trained = Shape(**spec["shape"]), spec.get("trained", False)
            alignment = replace(alignment, monotonic=shape.monotonic)
            chunks = self._chunks(shape) if shape.causal else None
            return Zipformer(
                Units(vocabulary), alignment, shape, spec["dropout"], is_trained, chunks
            )
        from surefoot.tasks.speech.models.wav2vec2 import Wav2Vec2Recognizer

        model = Wav2Vec2Recognizer(Units(vocabulary), alignment, source, spec["dropout"], new_head)
        model.masking &= self.masks
        return model

    def refuse_foreign_options(self, spec: Spec) -> None:
        if any(self.prompt) and whisper.KEY not in spec["vocabulary"]:
            raise InputError("options.language and options.task are for Whisper. Unset them.")
        if (self.chunk_ms or self.left_context_ms) and not (spec["shape"] or {}).get("causal"):
            raise InputError(
                "options.chunk_ms and options.left_context_ms are for a streaming model. "
                "Unset them, or train one, as with --model tiny-streaming."
            )

    def _chunks(self, shape: Shape) -> Chunks:
        from surefoot.tasks.speech.zipformer.context import Chunks

        size, step = self.chunk_ms or _CHUNK_MS, _FRAME_MS * max(2, *shape.downsampling)
        if size % step:
            raise InputError(f"options.chunk_ms is {size}. Give a multiple of {step}, such as 320.")
        return Chunks.of(size // _FRAME_MS, (self.left_context_ms or _LEFT_CONTEXT_MS) // _FRAME_MS)
