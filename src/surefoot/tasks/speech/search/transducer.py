"""Greedy and beam search for a transducer. Each takes the encoder's output, [frames, width]."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.speech.search.base import BIASED_CANDIDATES, Bias, Search, Tokens
from surefoot.tasks.speech.transducer.head import Transducer

_CACHED_CONTEXTS = 4096


class Scorer:
    """A transducer head, with the decoder's state cached for each context."""

    def __init__(self, head: Transducer, max_symbols_per_frame: int) -> None:
        self.head, self.max_symbols = head, 1 if head.monotonic else max_symbols_per_frame
        self._state = lru_cache(_CACHED_CONTEXTS)(partial(_state, head))

    def __call__(self, am: Tensor, prefixes: list[Tokens]) -> Tensor:
        """Return the log-probabilities of the next token after each prefix."""
        states = torch.stack([self._state(one[-self.head.decoder.context :]) for one in prefixes])
        return self.head.join(am, states).float().log_softmax(-1)

    def greedy(self, x: Tensor, frames: Sequence[int], prefixes: list[Tokens]) -> list[Tokens]:
        """Extend each prefix through its row of `x`, [batch, frames, width]."""
        am, hypotheses = self.head.frames(x), list(prefixes)
        for t in range(am.shape[1]):
            active = [n for n, length in enumerate(frames) if t < length]
            for _ in range(self.max_symbols):
                if not active:
                    break
                best = self(am[active, t], [hypotheses[n] for n in active]).argmax(-1).tolist()
                for n, token in zip(active, best, strict=True):
                    hypotheses[n] += (token,) if token else ()
                active = [n for n, token in zip(active, best, strict=True) if token]
        return hypotheses


def _state(head: Transducer, context: Tokens) -> Tensor:
    tokens = torch.tensor([context], dtype=torch.int64, device=head.output.weight.device)
    state: Tensor = head.tokens(head.decoder(tokens, None)[0, -1])
    return state


class TransducerSearch(Search[float]):
    """Hypotheses with the same tokens are merged at the end of each frame."""

    def __init__(self, scorer: Scorer, beam: int, bias: Bias | None = None) -> None:
        super().__init__(0, scorer.head.decoder.context, bias)
        self._scorer, self._beam = scorer, beam

    def advance(self, frames: Tensor) -> None:
        if self._beam == 1:
            (found,) = self._scorer.greedy(frames[None], [len(frames)], list(self.hypotheses))
            self._keep({found: 0})
            return
        step = self._monotonic_step if self._scorer.head.monotonic else self._step
        for frame in self._scorer.head.frames(frames):
            self._keep(step(frame))

    def _monotonic_step(self, frame: Tensor) -> dict[Tokens, float]:
        """Each hypothesis emits exactly one token or blank."""
        ended, extended = self._expand(frame, self.hypotheses, 2 * self._beam)
        return self._merged(ended, extended)

    def _step(self, frame: Tensor) -> dict[Tokens, float]:
        """Each hypothesis emits some tokens, and then a blank."""
        active, beams = self.hypotheses, dict[Tokens, float]()
        for _ in range(self._scorer.max_symbols + 1):
            ended, extended = self._expand(frame, active, self._beam)
            beams = self._merged(beams, ended)
            floor = min(beams.values()) if len(beams) >= self._beam else -np.inf
            active = {one: v for one, v in extended.items() if v > floor or one in beams}
            if not active:
                break
        return beams

    def _expand(
        self, frame: Tensor, active: dict[Tokens, float], count: int
    ) -> tuple[dict[Tokens, float], dict[Tokens, float]]:
        """Return the hypotheses after a blank, and the `count` best after a token."""
        prefixes = list(active)
        scores = self._scorer(frame, prefixes).cpu().double()
        scores += torch.tensor(list(active.values()), dtype=torch.float64)[:, None]
        by_token, extended = scores[:, 1:].flatten(), {}
        tried = len(prefixes) * BIASED_CANDIDATES if self._bias else 0
        values, indices = by_token.topk(min(max(count, tried), len(by_token)))
        for value, index in zip(values.tolist(), indices.tolist(), strict=True):
            row, before = divmod(index, scores.shape[1] - 1)
            extended[*prefixes[row], before + 1] = value + self._bonus(prefixes[row], before + 1)
        return dict(zip(prefixes, scores[:, 0].tolist(), strict=True)), self._pruned(
            extended, count
        )

    def _merged(self, some: dict[Tokens, float], more: dict[Tokens, float]) -> dict[Tokens, float]:
        added = {one: float(np.logaddexp(some.get(one, -np.inf), v)) for one, v in more.items()}
        return self._pruned(some | added, self._beam)
