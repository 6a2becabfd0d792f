"""Decoding with transformers' `generate`, for any network and any generation settings."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.tasks.seq2seq.decoding.search import NOT_FINITE, Hypothesis, Search
from surefoot.tasks.seq2seq.passes import Padded

_NEUTRAL = {
    "min_length": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "use_cache": False,
    "output_attentions": False,
    "output_hidden_states": False,
}
_HANDLED = frozenset(
    "_from_model_config transformers_version use_cache bos_token_id pad_token_id eos_token_id "
    "decoder_start_token_id num_beams early_stopping length_penalty max_length max_new_tokens "
    "do_sample num_return_sequences".split()
)


def is_needed(config: Any) -> bool:
    """Return whether a generation config has rules that `search` lacks, such as banned n-grams."""
    rules = {k: v for k, v in config.to_diff_dict().items() if k not in _HANDLED and v is not None}
    has_tokens = isinstance(config.eos_token_id, int) and config.decoder_start_token_id is not None
    return not has_tokens or any(k not in _NEUTRAL or v != _NEUTRAL[k] for k, v in rules.items())


def generate(network: Any, source: Padded, how: Search, wanted: int) -> list[list[Hypothesis]]:
    """Return each sentence's `wanted` best hypotheses, without their probabilities."""

    def sample(prefixes: Tensor, logits: Tensor) -> Tensor:
        assert how.sampler
        tokens = how.sampler.choose(logits, slice(None), prefixes.shape[1] - 1)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

    with network.get_output_embeddings().register_forward_hook(_require_finite):
        outputs = network.generate(
            input_ids=source.ids,
            attention_mask=source.real.long(),
            num_beams=how.beam,
            early_stopping=how.beam > 1,
            max_new_tokens=how.longest,
            do_sample=False,
            num_return_sequences=wanted,
            logits_processor=[sample] if how.sampler else None,
        )[:, 1:].tolist()
    ended = (ids[: ids.index(how.end) + 1] if how.end in ids else ids for ids in outputs)
    found = [Hypothesis(ids, None) for ids in ended]
    return [found[start : start + wanted] for start in range(0, len(found), wanted)]


def _require_finite(_: nn.Module, __: object, logits: Tensor) -> None:
    if not logits.sum(dtype=torch.float32).isfinite():
        raise FloatingPointError(NOT_FINITE)
