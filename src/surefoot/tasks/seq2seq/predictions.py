"""The results of `predict`: translations, n-best lists, and the scores of given pairs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefoot.tasks.seq2seq.data_format import encode, shortened
from surefoot.tasks.seq2seq.decoding.options import Decoding
from surefoot.tasks.seq2seq.decoding.outputs import Output, decode
from surefoot.tasks.seq2seq.translator import Translator
from surefoot.utils.batching import split_by_size
from surefoot.utils.tensors import to_device

_TOKENS_AT_ONCE, _AT_WIDTH = 2048, 512  # a narrower model takes more
Result = dict[str, Any]


def translate(model: Translator, sources: list[str], limit: int, wanted: Decoding) -> list[Result]:
    """Translate the sources, in batches of similar lengths. `limit` is that of a source."""
    empty: Result = {"target": ""} | ({"n_best": []} if wanted.n_best else {})
    results = [{"source": one, **empty} for one in sources]
    filled = [result for result in results if result["source"].strip()]
    rows = _source_ids(model, [result["source"] for result in filled], limit)
    limit, width = model.within_positions(limit), getattr(model.network.config, "d_model", math.inf)
    size = _TOKENS_AT_ONCE * max(1, _AT_WIDTH // width) / max(1, (wanted.n_best or 1) / 4)
    for batch in _batches([min(len(row), limit) for row in rows], size):
        source = to_device(model.pad([rows[n] for n in batch], limit), model.network.device)
        for index, outputs in zip(batch, decode(model, source, wanted), strict=True):
            filled[index] |= {"target": outputs[0].text}
            filled[index] |= _truncated(len(rows[index]) > limit, outputs[0].truncated)
            if wanted.n_best:
                filled[index]["n_best"] = list(map(_entry, outputs))
    return results


def score(model: Translator, pairs: list[tuple[str, str]], limits: tuple[int, int]) -> list[Result]:
    """Return the mean log-probability of each pair's target, given its source."""
    results: list[Result] = [{"source": source, "target": target} for source, target in pairs]
    sources = _source_ids(model, [source for source, _ in pairs], limits[0])
    targets = encode(model.tokenizer, [shortened(one, limits[1]) for _, one in pairs], True)
    most_source, most_target = map(model.within_positions, limits)
    sizes = [
        min(len(a), most_source) + min(len(b), most_target)
        for a, b in zip(sources, targets, strict=True)
    ]
    for batch in _batches(sizes, _TOKENS_AT_ONCE):
        source = model.pad([sources[n] for n in batch], most_source)
        target = model.pad([targets[n] for n in batch], most_target)
        losses = model.row_losses(*to_device([source, target], model.network.device))
        if not math.isfinite(sum(losses)):
            raise FloatingPointError("the model's scores are not finite")
        for n, loss in zip(batch, losses, strict=True):
            results[n] |= {"score": round(-loss, 5), "tokens": min(len(targets[n]), most_target)}
            results[n] |= _truncated(len(sources[n]) > most_source, len(targets[n]) > most_target)
    return results


def _source_ids(model: Translator, texts: list[str], limit: int) -> list[list[int]]:
    model.use_languages()
    return encode(model.tokenizer, [shortened(model.prefix + one.strip(), limit) for one in texts])


def _batches(sizes: list[int], limit: float) -> Iterator[list[int]]:
    lengths = np.array(sizes, float)
    return (one.tolist() for one in split_by_size(lengths.argsort(kind="stable"), lengths, limit))


def _entry(output: Output) -> Result:
    found = {"target": output.text, "score": round(output.score or 0, 5), "tokens": output.tokens}
    return found | _truncated(False, output.truncated)


def _truncated(source: bool, target: bool) -> Result:
    sides = ["source"] * source + ["target"] * target
    return {"truncated": sides} if sides else {}
