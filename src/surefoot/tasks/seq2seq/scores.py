"""BLEU, chrF and ROUGE, as counts that add up across batches."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from itertools import count, takewhile, zip_longest
from typing import Any

from surefoot.errors import require

_ROUGE = ("rouge1", "rouge2", "rougeL")


def counts(outputs: list[str], references: list[list[str]], tokenize: str) -> Counter[str]:
    """ROUGE takes the best of an example's references, and the others take them together."""
    total: Counter[str] = Counter()
    streams = list(zip_longest(*references))
    for name, metric in _metrics(tokenize).items():
        for statistics in metric._extract_corpus_statistics(outputs, streams):
            total.update({f"{name} {place}": value for place, value in enumerate(statistics)})
    for output, some in zip(outputs, references, strict=True):
        total.update({k: v.fmeasure for k, v in _rouge().score_multi(some, output).items()})
    return total


def scores(total: Mapping[str, float], tokenize: str) -> dict[str, float]:
    result = {}
    for name, metric in _metrics(tokenize).items():
        keys = takewhile(total.__contains__, (f"{name} {place}" for place in count()))
        result[name] = float(metric._compute_score_from_stats([total[key] for key in keys]).score)
    return result | {name: 100 * total[name] / total["examples"] for name in _ROUGE}


@cache
def _metrics(tokenize: str) -> dict[str, Any]:
    """Their statistics are not public, so a test holds the result to `corpus_score`."""
    sacrebleu = require("sacrebleu", "seq2seq", "Scoring")
    return {"bleu": sacrebleu.BLEU(tokenize=tokenize, force=True), "chrf": sacrebleu.CHRF()}


@cache
def _rouge() -> Any:
    scorer = require("rouge_score.rouge_scorer", "seq2seq", "Scoring")
    words = require("rouge_score.tokenizers", "seq2seq", "Scoring").DefaultTokenizer(True)
    return scorer.RougeScorer(_ROUGE, tokenizer=words)  # its own default sets up the root logger
