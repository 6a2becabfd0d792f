"""The times of Whisper's tokens, from where its decoder attends in the audio."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.tasks.speech.models.forced_alignment import Emission, align_transducer

_SMOOTHED_FRAMES = 7


@contextmanager
def recording_attention(network: Any, frames: int) -> Iterator[list[Tensor]]:
    """Collect the cross-attention of the heads that follow time, each [positions, frames].

    A model that does not list those heads has them in the upper half of its decoder.
    """
    layers, weights = network.model.decoder.layers, list[Tensor]()
    upper = range(len(layers) // 2, len(layers)), range(network.config.decoder_attention_heads)
    heads = getattr(network.generation_config, "alignment_heads", None) or product(*upper)

    def record(head: int, layer: Any, args: Any, kwargs: Any) -> None:
        own = slice(head * layer.head_dim, (head + 1) * layer.head_dim)
        queries = layer.q_proj(args[0] if args else kwargs["hidden_states"])[0, :, own]
        keys = layer.k_proj(kwargs["key_value_states"][:, :frames])[0, :, own]
        weights.append((queries @ keys.T * layer.scaling).float().softmax(1))

    with ExitStack() as hooks:
        for layer, head in heads:
            if layer < len(layers):  # a distilled model may have kept its teacher's list
                register = layers[layer].encoder_attn.register_forward_pre_hook
                hooks.enter_context(register(partial(record, head), with_kwargs=True))
        yield weights


def emissions(
    weights: Tensor, tokens: Sequence[int], probabilities: Sequence[float]
) -> list[Emission]:
    """Give each token a stretch of frames, in order, and keep the part that it attends to most.

    weights: [heads, positions, frames]. The last positions predict the tokens, and then the end.
    """
    weights = weights[:, -len(tokens) - 2 :]
    standard = (weights - weights.mean(1, True)) / (weights.std(1, keepdim=True) + 1e-9)
    padded = torch.nn.functional.pad(standard, (_SMOOTHED_FRAMES // 2,) * 2, "replicate")
    scores = padded.unfold(2, _SMOOTHED_FRAMES, 1).median(3).values.mean(0).cpu().numpy()
    # It is a transducer's lattice in which waiting earns the score, and moving on is free.
    moves = align_transducer(scores, np.zeros_like(scores[1:]), [*tokens, 0], monotonic=False)
    found, attention = [], weights.mean(0).cpu().numpy()
    for row, (move, following) in enumerate(pairwise(moves)):
        own = attention[row + 1, move.start : max(move.end, following.start)]
        strong = move.start + np.flatnonzero(own >= own.max() / 2)
        found.append(Emission(tokens[row], int(strong[0]), int(strong[-1]) + 1, probabilities[row]))
    return found
