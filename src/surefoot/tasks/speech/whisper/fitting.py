"""Fitting Whisper's settings to a corpus."""

import math
from typing import Any

from pyarrow import compute

from surefoot.data.corpus import Corpus
from surefoot.errors import InputError
from surefoot.tasks.base import Spec

ALLOWED = "allowed_tokens"
"""The key in a spec of the tokens that the training text has anywhere, and first."""
_UTTERANCES_IN_A_BATCH = 4, 64


def defaults(width: int, train: Corpus) -> dict[str, Any]:
    """The learning rate is about a fortieth of the one that this size was pretrained with."""
    fewest, most = _UTTERANCES_IN_A_BATCH
    utterances = min(most, max(fewest, math.sqrt(train.examples) / 4))
    return {
        "batch.size": math.ceil(utterances * train.units / train.examples),
        "train.epochs": 3,
        "optim.lr": round(3.75e-5 * (384 / max(384, width)) ** 1.6, 7),
        "optim.warmup": 0.1,
    }


def fit(model: Any, spec: Spec, train: Corpus) -> Spec:
    """Let the model write whatever its training text has. Return the spec that says so."""
    if not model.units.prompt.language:
        raise InputError(
            "To train Whisper, name the language of the audio, as with --set options.language=en"
        )
    both = zip(spec.get(ALLOWED, ([], [])), _barred_in(train, model), strict=True)
    allowed = [sorted({*earlier, *more}) for earlier, more in both]
    model.allow(*allowed)
    return spec | {ALLOWED: allowed}


def _barred_in(train: Corpus, model: Any) -> list[list[int]]:
    """Return the barred tokens that the training text has anywhere, and those that it has first."""
    generation, anywhere, first = model.network.generation_config, set[int](), set[int]()
    for rows in train.scan():
        anywhere.update(compute.list_flatten(rows["tokens"]).unique().to_pylist())
        first.update(compute.list_element(rows["tokens"], 0).unique().to_pylist())
    return [
        sorted(anywhere.intersection(generation.suppress_tokens or ())),
        sorted(first.intersection(generation.begin_suppress_tokens or ())),
    ]
