from collections import Counter
from itertools import zip_longest

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from surefoot.tasks.seq2seq import scores
from surefoot.tasks.seq2seq.sentences import pairs


def test_counts_of_batches_add_up_to_the_libraries_corpus_scores():
    texts = [pair["source"] for pair in pairs(120, 0)]
    outputs, references = ["", *texts[1:30]], [texts[30 + n :: 30][: 1 + n % 3] for n in range(30)]
    total = Counter(examples=30)
    for start in range(0, 30, 7):
        total.update(
            scores.counts(outputs[start : start + 7], references[start : start + 7], "13a")
        )
    streams = list(zip_longest(*references))
    expected = {
        "bleu": sacrebleu.corpus_bleu(outputs, streams).score,
        "chrf": sacrebleu.corpus_chrf(outputs, streams).score,
    }
    for name in ("rouge1", "rouge2", "rougeL"):
        rouge = RougeScorer([name], use_stemmer=True)
        best = (
            max(rouge.score(one, output)[name].fmeasure for one in some)
            for output, some in zip(outputs, references, strict=True)
        )
        expected[name] = 100 * sum(best) / 30
    assert min(expected.values()) > 1
    assert scores.scores(total, "13a") == pytest.approx(expected)
