"""An encoder-decoder with its tokenizer: batches and the loss."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.seq2seq import languages, t5_rescaling
from surefoot.tasks.seq2seq.decoding.search import Hypothesis, Search
from surefoot.tasks.seq2seq.packed import transformer
from surefoot.tasks.seq2seq.passes import Padded, Passes
from surefoot.tasks.seq2seq.presets import LSTM_TYPE

_IGNORED = -100


class Translator(nn.Module):
    """A transformers encoder-decoder with its tokenizer."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network, self.tokenizer = network, tokenizer
        self.passes, self.prefix = _passes_for(network), ""
        self.engine: Callable[[Padded, Search, int], list[list[Hypothesis]]] | None = None
        """What searches in place of the network, in an int8 export."""
        self.languages: languages.Wanted | None = None
        """The languages that `use_languages` has yet to set."""
        self.new_tokens: dict[str, list[str]] = {}
        """The tokens whose rows the first step initialises, each with its subwords."""
        self.sampling = 0.0
        """How often the decoder trains on its own last token, not the true one."""
        self.in_half = False
        self._scaling = ExitStack()
        # Beam search stops once `beam` outputs have ended. That is CTranslate2's only rule, so
        # storing it makes CTranslate2, stock transformers and `search` give the same text.
        if (network.generation_config.num_beams or 1) > 1:
            network.generation_config.early_stopping = True

    def scale(self, factors: t5_rescaling.Factors) -> None:
        """Replace the fp16 scaling factors. See `t5_rescaling`."""
        self._scaling.close()
        self._scaling = t5_rescaling.scale_under_autocast(self.network, factors)

    def use_languages(self) -> None:
        """Set the language codes. This is lazy, since not every command needs them."""
        if self.languages:
            languages.set_in_tokenizer(self.tokenizer, self.languages)
            languages.set_in_decoding(self.network, self.tokenizer)
            self.languages = None

    def within_positions(self, limit: int) -> int:
        """Cap a length at the number of positions that the model has."""
        return min(limit, getattr(self.network.config, "max_position_embeddings", None) or limit)

    def longest_output(self, limit: int) -> int:
        """Return the most tokens to generate. The start token takes the first position."""
        return self.within_positions(limit + 1) - 1

    def pad(self, rows: list[list[int]], limit: int) -> Padded:
        """Pad rows, to a multiple of 8 in half precision. Truncation keeps the closing tokens."""
        limit = self.within_positions(limit)
        lengths = np.array([len(row) for row in rows])
        longest = min(int(lengths.max()), limit)
        if self.in_half or torch.is_autocast_enabled(self.network.device.type):
            longest = self.within_positions(longest + -longest % 8)
        ids = np.full((len(rows), longest), self.tokenizer.pad_token_id or 0, np.int64)
        for index, row in enumerate(rows):
            row = row if len(row) <= limit else self._truncated(row, limit)
            ids[index, : len(row)] = row
        real = np.arange(longest) < np.minimum(lengths, limit)[:, None]
        return Padded(torch.from_numpy(ids), torch.from_numpy(real), int((lengths > limit).sum()))

    def forward(self, source: Padded, target: Padded) -> Tensor:
        """Return the logits of the target tokens that are not padding: [tokens, vocabulary]."""
        encoded = self.passes.encode(source)
        return self.passes.logits(encoded, self._decoder_input(encoded, target), target.real)

    def loss(self, source: Padded, target: Padded, smoothing: float) -> Tensor:
        """Return the cross-entropy, summed over the target tokens."""
        encoded = self.passes.encode(source)
        return self.passes.loss(encoded, self._decoder_input(encoded, target), target, smoothing)

    def row_losses(self, source: Padded, target: Padded) -> list[float]:
        """Return each row's mean cross-entropy over its target tokens."""
        logits, labels = self(source, target).float(), target.ids[target.real]
        losses = functional.cross_entropy(logits, labels, reduction="none").cpu()
        return [float(row.mean()) for row in losses.split(target.real.sum(1).tolist())]

    def special_ids(self) -> set[int]:
        """Return the tokens that an output's text leaves out."""
        codes = getattr(self.tokenizer, "lang_code_to_id", {}).values()
        return {*self.tokenizer.all_special_ids, *codes} - {self.tokenizer.unk_token_id}

    def _truncated(self, row: list[int], limit: int) -> list[int]:
        closing = list(takewhile(self.special_ids().__contains__, row[:-3:-1]))[::-1]
        return row[: limit - len(closing)] + closing

    def _shifted(self, target: Padded) -> Tensor:
        """Return the target shifted right."""
        if shift := getattr(self.network, "prepare_decoder_input_ids_from_labels", None):
            return shift(labels=target.ids.masked_fill(~target.real, _IGNORED))  # type: ignore[no-any-return]
        start = self.network.config.decoder_start_token_id
        return functional.pad(target.ids[:, :-1], (1, 0), value=start)

    def _decoder_input(self, encoded: Any, target: Padded) -> Tensor:
        previous = self._shifted(target)
        if self.training and self.sampling:
            return self._with_own_tokens(encoded, target, previous)
        return previous

    def _with_own_tokens(self, encoded: Any, target: Padded, previous: Tensor) -> Tensor:
        """Apply scheduled sampling in two passes (Mihaylova and Martins, 2019)."""
        with torch.no_grad():
            logits = self.passes.logits(encoded, previous, target.real).float()
            gumbel = -torch.rand_like(logits).log().neg().log()  # unlike multinomial, it takes NaN
            own = target.ids.masked_scatter(target.real, (logits + gumbel).argmax(1))
        torch.clear_autocast_cache()  # or the second pass gets weights that take no gradient
        swapped = torch.rand(previous.shape, device=previous.device) < self.sampling
        swapped[:, 0] = False
        return torch.where(swapped & target.real, own.roll(1, 1), previous)


def _passes_for(network: Any) -> Passes:
    if network.config.model_type == LSTM_TYPE:
        from surefoot.tasks.seq2seq.lstm import LstmPasses

        return LstmPasses(network)
    return (transformer.PackedPasses if transformer.supports(network.config) else Passes)(network)
