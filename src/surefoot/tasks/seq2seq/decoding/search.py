"""Beam search that drops each sentence as it finishes. It gives the outputs of `generate`."""

from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.tasks.seq2seq.decoding.sampling import Sampler
from surefoot.tasks.seq2seq.passes import OwnPasses, Padded

_BLOCK = 64
_LOGITS_AT_ONCE = 1 << 23
NOT_FINITE = "the model's logits are not finite"


class Hypothesis(NamedTuple):
    ids: list[int]
    """The generated tokens, with the end token if it was reached."""
    log_probability: float | None


class Search(NamedTuple):
    start: int
    end: int
    longest: int
    beam: int
    length_penalty: float
    sampler: Sampler | None = None
    """It chooses each token, with a beam of 1."""


def search(passes: OwnPasses, source: Padded, how: Search) -> list[list[Hypothesis]]:
    """Return each sentence's hypotheses, best first. It ends once `beam` of them have finished."""
    beam, device, decoder = (
        how.beam,
        source.ids.device,
        passes.decoder(passes.encode(source), how.beam),
    )
    finished: list[list[Hypothesis]] = [[] for _ in source.ids]
    live = torch.arange(len(finished), device=device)
    prefixes = live.new_full((len(live) * beam, 1), how.start)
    totals = torch.full((len(live), beam), -torch.inf, device=device)
    totals[:, 0] = 0
    for step in range(how.longest):
        logs, tokens = _candidates(passes, decoder.step(prefixes[:, -1]), how, live, step)
        totals, chosen = (totals.view(-1, 1) + logs).view(len(live), -1).topk(2 * beam)
        rows = chosen // logs.shape[1] + beam * torch.arange(len(live), device=device)[:, None]
        tokens = tokens.view(len(live), -1).gather(1, chosen)
        ends = tokens == how.end
        # Only the best `beam` may finish. The others are there to take their places.
        done = (ends | (step + 1 == how.longest))[:, :beam] & totals[:, :beam].isfinite()
        where, left = done.nonzero(as_tuple=True), None
        if len(where[0]):
            ids = torch.cat([prefixes[rows[where], 1:], tokens[where][:, None]], 1)
            for sentence, *found in zip(
                live[where[0]].tolist(), ids.tolist(), totals[where].tolist(), strict=True
            ):
                finished[sentence].append(Hypothesis(*found))
            is_open = [len(finished[sentence]) < beam for sentence in live.tolist()]
            if not any(is_open):
                break
            left = None if all(is_open) else live.new_tensor(is_open).nonzero()[:, 0]
        totals, chosen = totals.masked_fill(ends, -torch.inf).topk(beam)
        rows, tokens = rows.gather(1, chosen), tokens.gather(1, chosen)
        if left is not None:
            live, totals, rows, tokens = (one[left] for one in (live, totals, rows, tokens))
        decoder.select(rows.flatten(), left)
        prefixes = torch.cat([prefixes[rows.flatten()], tokens.view(-1, 1)], 1)

    def cost(one: Hypothesis) -> float:
        return float(-(one.log_probability or 0) / len(one.ids) ** how.length_penalty)

    return [sorted(some, key=cost)[:beam] for some in finished]


def _candidates(
    passes: OwnPasses, states: Tensor, how: Search, live: Tensor, step: int
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and ids of each row's best next tokens: [rows, at least 2]."""
    if how.sampler:
        logs = _log_probabilities(passes, states)
        tokens = how.sampler.choose(logs, live, step)
        chosen = torch.nn.functional.pad(logs.gather(1, tokens), (0, 1), value=-torch.inf)
        return chosen, tokens.expand(-1, 2)
    pieces = -(-len(states) * passes.network.config.vocab_size // _LOGITS_AT_ONCE)
    best = [_top(_log_probabilities(passes, some), how.beam + 1) for some in states.chunk(pieces)]
    return torch.cat([one for one, _ in best]), torch.cat([one for _, one in best])


def _log_probabilities(passes: OwnPasses, states: Tensor) -> Tensor:
    logs = passes.output_layer(states).log_softmax(1, torch.float32)
    if logs[:, 0].isnan().any():  # a NaN or +inf logit makes its whole row NaN
        raise FloatingPointError(NOT_FINITE)
    return logs


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)`, faster: the best lie in the blocks with the best maxima."""
    rows, size = values.shape
    whole = size - size % _BLOCK
    if whole < 2 * count * _BLOCK:
        return values.topk(min(count, size))
    blocks = values[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count, sorted=False).indices
    ids = torch.arange(size, device=values.device)
    inside = (blocks[..., None] * _BLOCK + ids[:_BLOCK]).flatten(1)
    ids = torch.cat([inside, ids[whole:].expand(rows, -1)], 1)
    best, where = values.gather(1, ids).topk(count)
    return best, ids.gather(1, where)
