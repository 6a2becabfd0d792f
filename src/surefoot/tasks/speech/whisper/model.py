"""Whisper as a `Recognizer`. It always encodes 30 seconds, as it does in transformers."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from surefoot.tasks import huggingface
from surefoot.tasks.speech.collate import Batch, Padded
from surefoot.tasks.speech.models.forced_alignment import Emission
from surefoot.tasks.speech.models.presets import MODEL_HINT, SAMPLE_RATE
from surefoot.tasks.speech.models.recognizer import EncoderOutput, Recognizer
from surefoot.tasks.speech.search.base import Tokens
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.whisper import timing
from surefoot.tasks.speech.whisper.units import WhisperUnits
from surefoot.utils.files import write_json

_UTTERANCES_AT_ONCE = 8  # outside training. A batch counts seconds, but each utterance costs 30
_IGNORED = -100


class Whisper(Recognizer):
    units: WhisperUnits

    def __init__(
        self, units: WhisperUnits, alignment: Alignment, source: str, dropout: float | None
    ) -> None:
        super().__init__(units, alignment)
        library = huggingface.library(f"The model {source}")
        with huggingface.loading(source, MODEL_HINT):
            self.network, _ = huggingface.load_network(
                library.WhisperForConditionalGeneration,
                source,
                config=huggingface.load_config(source, dropout),
                dtype=torch.float32,
            )
            self.extractor = huggingface.load(library.AutoFeatureExtractor, source)
        self.network.model.encoder.embed_positions.requires_grad_(False)  # they are sinusoids
        generation = self.network.generation_config
        if getattr(generation, "is_multilingual", False):  # saved, so transformers uses them too
            generation.language, generation.task = units.prompt.language, units.prompt.task
            generation.forced_decoder_ids = None
        generation.return_timestamps = False

    def allow(self, anywhere: Collection[int], first: Collection[int]) -> None:
        """Let the search emit these tokens. By default it bars symbols, such as quotes."""
        generation = self.network.generation_config
        for name, allowed in ("suppress_tokens", anywhere), ("begin_suppress_tokens", first):
            if barred := getattr(generation, name):
                setattr(generation, name, [one for one in barred if one not in allowed] or None)

    def forward(self, inputs: Padded) -> EncoderOutput:
        """The output has 30 seconds for each utterance. `frames` counts those of its audio."""
        sounds = [
            one[:n] for one, n in zip(inputs.values.cpu().numpy(), inputs.lengths, strict=True)
        ]
        with torch.autocast("cpu", enabled=False):
            found = self.extractor(sounds, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        features, encoder = found.input_features.to(self.device), self.network.model.encoder
        x = [encoder(some).last_hidden_state for some in features.split(self._group(len(sounds)))]
        return EncoderOutput(
            torch.cat(x), np.array(list(map(self.alignment.frames, inputs.lengths)))
        )

    def losses(self, encoded: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        """Only the text and its end are predicted, and not the prompt."""
        tokens, lengths = batch.targets.values, torch.from_numpy(batch.targets.lengths)[:, None]
        after_end = (torch.arange(tokens.shape[1]) - lengths).to(tokens.device)
        end = self.units.tokenizer.eos_token_id
        labels = tokens.masked_fill(after_end == 0, end).masked_fill(after_end > 0, _IGNORED)
        total, size = encoded.x.new_zeros((), dtype=torch.float32), self._group(len(tokens))
        groups = (one.split(size) for one in (encoded.x, tokens, labels))
        for x, given, wanted in zip(*groups, strict=True):
            logits = self._logits(x, given[:, :-1]).float().flatten(0, 1)
            total = total + functional.cross_entropy(logits, wanted.flatten(), reduction="sum")
        return {"cross_entropy": total}

    def loss_weight(self, encoded: EncoderOutput, batch: Batch) -> int:
        return int((batch.targets.lengths + 1).sum())

    def row(self, encoded: EncoderOutput, number: int) -> EncoderOutput:
        return EncoderOutput(encoded.x[number, None], encoded.frames[number, None])

    def search(self, encoded: EncoderOutput, decoding: Decoding) -> list[Tokens]:
        found = []
        for x in encoded.x.split(max(1, _UTTERANCES_AT_ONCE // decoding.beam)):
            rows = self.network.generate(encoder_outputs=_wrapped(x), num_beams=decoding.beam)
            found += [tuple(filter(self.units.is_text, row)) for row in rows.tolist()]
        return found

    def align(self, one: EncoderOutput, tokens: Tokens, head: str) -> list[Emission]:
        given = torch.tensor([tokens], device=self.device)
        prompt = self._prompt(one.x)  # first, since detecting a language runs the decoder
        with timing.recording_attention(self.network, int(one.frames[0])) as weights:
            logits = self._logits(one.x, given, prompt)[0]
        probabilities = logits[:-1].float().softmax(1).gather(1, given.T)[:, 0].tolist()
        return timing.emissions(torch.stack(weights), tokens, probabilities)

    def save(self, folder: Path) -> None:
        """Save in the layout of transformers, so that its pipeline can open the folder."""
        huggingface.save_network(self.network, folder)
        self.extractor.save_pretrained(folder)
        self.units.tokenizer.save_pretrained(folder)
        if spellings := self.units.tokenizer.english_spelling_normalizer:
            write_json(folder / "normalizer.json", spellings)

    def _group(self, utterances: int) -> int:
        return utterances if self.training else _UTTERANCES_AT_ONCE

    def _logits(self, x: Tensor, tokens: Tensor, prompt: Tensor | None = None) -> Tensor:
        """Return the logits of each token, and of what follows the last."""
        prompt = self._prompt(x) if prompt is None else prompt
        logits: Tensor = self.network(
            encoder_outputs=_wrapped(x),
            decoder_input_ids=torch.cat([prompt, tokens], 1),
            use_cache=False,
        ).logits
        return logits[:, prompt.shape[1] - 1 :]

    def _prompt(self, x: Tensor) -> Tensor:
        """Return the tokens before each utterance's text."""
        generation, (language, task) = self.network.generation_config, self.units.prompt
        ids = [generation.decoder_start_token_id, generation.no_timestamps_token_id]
        is_multilingual = getattr(generation, "is_multilingual", False)
        if is_multilingual:
            ids[1:1] = generation.lang_to_id.get(f"<|{language}|>", 0), generation.task_to_id[task]
        prompt = torch.tensor([ids] * len(x), device=x.device)
        if is_multilingual and not language:
            prompt[:, 1] = self.network.detect_language(encoder_outputs=_wrapped(x))
        return prompt


def _wrapped(x: Tensor) -> Any:
    return import_module("transformers.modeling_outputs").BaseModelOutput(x)
