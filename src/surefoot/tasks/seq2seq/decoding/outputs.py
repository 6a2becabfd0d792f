"""Decoding a batch into texts, with whichever search the model allows."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch

from surefoot.errors import InputError
from surefoot.tasks.seq2seq.decoding import generate
from surefoot.tasks.seq2seq.decoding.options import Decoding
from surefoot.tasks.seq2seq.decoding.sampling import Sampler
from surefoot.tasks.seq2seq.decoding.search import Hypothesis, Search, search
from surefoot.tasks.seq2seq.passes import OwnPasses, Padded
from surefoot.tasks.seq2seq.translator import Translator
from surefoot.utils.tensors import to_device


class Output(NamedTuple):
    text: str
    truncated: bool
    tokens: int
    score: float | None
    """The mean log-probability of its tokens, if n-best lists were asked for."""


@torch.no_grad()
def decode(model: Translator, source: Padded, wanted: Decoding) -> list[list[Output]]:
    """Return each source's outputs. Raise `FloatingPointError` if a logit is NaN or inf."""
    model.use_languages()
    config, count = model.network.generation_config, wanted.n_best or 1
    how = Search(
        start=config.decoder_start_token_id,
        end=model.tokenizer.eos_token_id,
        longest=model.longest_output(wanted.longest),
        beam=wanted.beam or max(config.num_beams or 1, count),
        length_penalty=1 if config.length_penalty is None else config.length_penalty,
    )
    copies = Padded(*(one.repeat_interleave(count, 0) for one in source[:2]))  # type: ignore[arg-type]
    if wanted.sampling:
        sampler = Sampler.of(wanted.sampling, source, count, how.longest)
        found = [*chain(*_search(model, copies, how._replace(beam=1, sampler=sampler), 1))]
    else:
        found = [*chain(*_search(model, source, how, count))]
    if len(found) < len(copies.ids):
        raise InputError(f"This model cannot give {count} outputs. Lower options.n_best.")
    hidden, known = model.special_ids(), len(model.tokenizer)
    shown = [[one for one in ids if one not in hidden and one < known] for ids, _ in found]
    scores = _scores(model, copies, found) if wanted.n_best else (None for _ in found)
    chosen = how.longest - (config.forced_eos_token_id is not None)  # a forced end truncates
    outputs = [
        Output(text.strip(), how.end not in ids[:chosen], len(ids), score)
        for text, (ids, _), score in zip(
            model.tokenizer.batch_decode(shown), found, scores, strict=True
        )
    ]
    return [outputs[start : start + count] for start in range(0, len(outputs), count)]


def _search(model: Translator, source: Padded, how: Search, count: int) -> list[list[Hypothesis]]:
    config = model.network.generation_config
    if model.engine:
        return model.engine(source, how, count)
    is_plain = config.eos_token_id == how.end and not generate.is_needed(config)
    if is_plain and isinstance(model.passes, OwnPasses):
        return [some[:count] for some in search(model.passes, source, how)]
    return generate.generate(model.network, source, how, count)


def _scores(model: Translator, sources: Padded, found: list[Hypothesis]) -> Iterator[float]:
    if found[0].log_probability is None:
        target = model.pad([ids for ids, _ in found], max(len(ids) for ids, _ in found))
        return (-loss for loss in model.row_losses(sources, to_device(target, sources.ids.device)))
    return ((total or 0) / len(ids) for ids, total in found)
