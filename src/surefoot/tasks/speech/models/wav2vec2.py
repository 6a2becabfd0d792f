"""A Hugging Face CTC model of the wav2vec2 family. Its convolutions stay frozen, as is usual."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.errors import InputError
from surefoot.tasks import huggingface
from surefoot.tasks.speech.collate import Padded
from surefoot.tasks.speech.models.presets import MODEL_HINT, SAMPLE_RATE
from surefoot.tasks.speech.models.recognizer import EncoderOutput, Recognizer
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.vocab.files import SPACE


class Wav2Vec2Recognizer(Recognizer):
    """Wraps an `AutoModelForCTC`. With `new_head`, its output layer is replaced to fit `units`."""

    def __init__(
        self, units: Units, alignment: Alignment, source: str, dropout: float | None, new_head: bool
    ) -> None:
        super().__init__(units, alignment)
        library = huggingface.library(f"The model {source}")
        with huggingface.loading(source, MODEL_HINT):
            self.network, fresh = huggingface.load_network(
                library.AutoModelForCTC,
                source,
                ("masked_spec_embed", "lm_head") if new_head else ("masked_spec_embed",),
                config=huggingface.load_config(source, dropout),
                dtype=torch.float32,
            )
            self.extractor = huggingface.load(library.AutoFeatureExtractor, source)
        if self.extractor.sampling_rate != SAMPLE_RATE:
            raise InputError(f"{source} does not take audio at {SAMPLE_RATE:,} Hz. {MODEL_HINT}")
        for name in fresh:
            if name.endswith("masked_spec_embed"):  # some releases leave it uninitialized
                nn.init.uniform_(self.network.get_parameter(name))
        if new_head:
            self.network.lm_head = nn.Linear(self.network.lm_head.in_features, len(units.tokens))
            self.network.config.update({"vocab_size": len(units.tokens), "pad_token_id": 0})
        self.network.freeze_feature_encoder()
        self.masking = dropout != 0

    def forward(self, inputs: Padded) -> EncoderOutput:
        values, lengths = inputs
        sounds = [one[:length] for one, length in zip(values, lengths, strict=True)]
        if self.extractor.do_normalize:
            sounds = [(one - one.mean()) / (one.var(correction=0) + 1e-7).sqrt() for one in sounds]
        if self.training:  # transformers draws its masks from numpy's generator
            np.random.seed(int(torch.randint(1 << 32, ())))
        frames = np.array([self.alignment.frames(length) for length in lengths])
        if self.extractor.return_attention_mask:
            mask = torch.from_numpy(np.arange(values.shape[1]) < lengths[:, None]).to(values.device)
            return EncoderOutput(self._logits(sounds, frames.max(), mask.long()), frames)
        if self.training and not values.is_cpu:  # it was pretrained with zero padding
            return EncoderOutput(self._logits(sounds, frames.max()), frames)
        # Padding would change its output, and on a CPU a batch is no faster.
        logits = [self._logits([one], n)[0] for one, n in zip(sounds, frames, strict=True)]
        return EncoderOutput(nn.utils.rnn.pad_sequence(logits, batch_first=True), frames)

    def save(self, folder: Path) -> None:
        """Save in the layout of transformers, so that its pipeline can open the folder."""
        huggingface.save_network(self.network, folder)
        self.extractor.save_pretrained(folder)
        names = ["|" if token == SPACE else token for token in self.units.tokens]
        settings = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "pad_token": names[self.units.blank]}
        files: dict[str, Any] = {"vocab.json": {name: n for n, name in enumerate(names)}}
        for name, content in (files | {"tokenizer_config.json": settings}).items():
            (folder / name).write_text(json.dumps(content), encoding="utf-8")

    def _logits(self, sounds: list[Tensor], frames: int, mask: Tensor | None = None) -> Tensor:
        config = self.network.config
        before = getattr(config, "apply_spec_augment", True)
        fits = int(frames) > config.mask_time_length  # transformers refuses a shorter batch
        config.apply_spec_augment = before and self.masking and fits
        try:
            padded = nn.utils.rnn.pad_sequence(sounds, batch_first=True)
            logits: Tensor = self.network(padded, attention_mask=mask).logits
        finally:
            config.apply_spec_augment = before
        return logits
