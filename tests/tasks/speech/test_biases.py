import gzip
import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import surefoot
from surefoot.tasks.speech.models.presets import PRESETS
from surefoot.tasks.speech.search.ctc import collapse, ctc_search
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.search.transducer import Scorer, TransducerSearch
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.speech.transducer.head import Transducer
from tests.support.data import read_jsonl
from tests.support.tasks import speech

LETTERS = Units({"kind": "characters", "tokens": ["<blk>", "▁", "A", "B"], "blank": 0})
PIECES = Units({"kind": "pieces", "tokens": ["<blk>", "▁", "A", "B", "▁A", "▁AB"], "blank": 0})
ARPA = """A note before the data.
\\data\\
ngram 1=6
ngram 2=3
ngram 3=1

\\1-grams:
-99\t<s>\t-0.5
-0.9\t</s>
-2\t<unk>
-0.6\ta\t-0.3
-0.7\tb\t-0.2
-1.1\tab

\\2-grams:
-0.2\t<s> b\t-0.1
-0.4\tb a\t-0.25
-0.15\ta </s>

\\3-grams:
-0.05\t<s> b a

\\end\\
"""
# Worked out by hand from the file: the log10 probability of each whole sentence.
SENTENCES = {
    "B A": -0.2 - 0.05 + (-0.25 - 0.15),
    "A B": (-0.5 - 0.6) + (-0.3 - 0.7) + (-0.2 - 0.9),
    "B AB": -0.2 + (-0.1 - 0.2 - 1.1) - 0.9,
    "BB A": (-0.5 - 2 - 10) - 0.6 - 0.15,
    "": -0.5 - 0.9,
}


@pytest.fixture
def lm(tmp_path):
    (tmp_path / "lm.arpa").write_text(ARPA)
    return tmp_path / "lm.arpa"


def total(bias, tokens):
    state, bonuses = bias.start, []
    for token in tokens:
        bonus, state = bias.step(state, token)
        bonuses.append(bonus)
    return sum(bonuses) + bias.end(state)


@pytest.mark.parametrize("units", [LETTERS, PIECES])
@pytest.mark.parametrize("sentence", SENTENCES)
def test_a_sentence_gets_its_backed_off_probability_however_it_is_cut(lm, units, sentence):
    bias = Decoding(lm=str(lm), lm_weight=0.7, word_bonus=2).bias(units)
    expected = 0.7 * math.log(10) * SENTENCES[sentence] + 2 * len(sentence.split())
    assert total(bias, units.encode(sentence)[0]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(ARPA.encode()),
        ARPA.replace("\n", "\r\n").encode("utf-8-sig"),
        ARPA.replace("\t", "  ").replace("<unk>", "<UNK>").rstrip().encode("utf-16"),
    ],
)
def test_an_arpa_file_is_read_as_tools_and_editors_save_it(lm, saved):
    lm.write_bytes(saved)
    bias = Decoding(lm=str(lm), lm_weight=1, word_bonus=0).bias(LETTERS)
    found = total(bias, LETTERS.encode("BB A")[0])
    assert found == pytest.approx(math.log(10) * SENTENCES["BB A"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARPA[: ARPA.index("\\3")], "declares 10 n-grams, and has 9"),
        (ARPA.replace("-0.4\tb a", "b a"), r"lm\.arpa:17: .* is no 2-gram"),
        (ARPA.replace("-0.7", "nan"), r"lm\.arpa:12"),
        ("some text", r"no \\data"),
        ("mmap lm http://", "KenLM binary"),
        (ARPA.replace("\tab", "\t▁ab"), "subwords"),
        ("\\data\\\nngram 1=1\n\\1-grams:\n-1 xyz\n\\end\\", "spell no word"),
    ],
)
def test_a_wrong_language_model_is_refused(lm, content, message):
    lm.write_text(content, "utf-8")
    with pytest.raises(surefoot.InputError, match=message):
        Decoding(lm=str(lm)).bias(LETTERS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("AB", 2), ("B AB AB", 4), ("ABB", 0), ("BAB", 0), ("A", 0), ("A A B", 9), ("A BA", 0)],
)
def test_hotwords_pay_only_for_whole_phrases(tmp_path, text, expected):
    (file := tmp_path / "words.txt").write_text("ab\n\nA B :3\n")
    bias = Decoding(hotwords=str(file), hotword_score=1).bias(LETTERS)
    assert total(bias, LETTERS.encode(text)[0]) == pytest.approx(expected)


def test_a_hotword_that_cannot_be_written_is_refused(tmp_path):
    (file := tmp_path / "words.txt").write_text("ab\nabc\n")
    with pytest.raises(surefoot.InputError, match=r"words\.txt:2: .* no unit for 'C'"):
        Decoding(hotwords=str(file)).bias(LETTERS)
    with pytest.raises(surefoot.InputError, match="need beam search"):
        Decoding(given_beam=1, hotwords=("ab",))


def test_an_empty_file_of_hotwords_changes_nothing(tmp_path):
    (file := tmp_path / "words.txt").touch()
    assert total(Decoding(hotwords=str(file)).bias(LETTERS), LETTERS.encode("A B")[0]) == 0


def test_a_hotword_that_the_language_model_lacks_counts_as_its_rarest_word(lm):
    bias = Decoding(lm=str(lm), lm_weight=1, word_bonus=0, hotwords=("BB",)).bias(LETTERS)
    expected = math.log(10) * (-1.1 - 0.6 - 0.15) + 2 * 1.5
    assert total(bias, LETTERS.encode("BB A")[0]) == pytest.approx(expected, abs=1e-5)


def test_a_hotword_that_is_never_finished_does_not_crowd_out_the_right_text():
    said = [3, 0, 1, 3, 0, 3, 0, 1, 3]
    logits = 6 * np.eye(4, dtype=np.float32)[said]
    bias = Decoding(hotwords=("AB" * 10,), hotword_score=20).bias(LETTERS)
    assert LETTERS.decode(ctc_search(0, 4, bias).run(logits)) == "B BB B"


def test_a_wide_ctc_beam_finds_the_best_sum_of_both_scores(lm):
    bias, changed = Decoding(lm=str(lm), hotwords=("BB",), hotword_score=7).bias(LETTERS), 0
    for logits in np.random.default_rng(0).normal(0, 2, (8, 5, 4)).astype(np.float32):
        sums = Counter()
        for path in itertools.product(range(4), repeat=5):
            sums[collapse(path, 0)] += np.exp(logits[range(5), path].sum())
        expected = max(sums, key=lambda one: math.log(sums[one]) + total(bias, one))
        assert ctc_search(0, 400, bias).run(logits) == expected
        changed += expected != sums.most_common(1)[0][0]
    assert changed > 2


@pytest.mark.parametrize("monotonic", [True, False])
@torch.no_grad()
def test_a_transducers_beam_adds_the_bias_to_each_hypothesis(lm, monotonic):
    torch.manual_seed(0)
    scorer = Scorer(Transducer(replace(PRESETS["tiny"], monotonic=monotonic), 4), 2)
    bias, x = Decoding(lm=str(lm), hotwords=("AB",)).bias(LETTERS), torch.randn(2, 96)
    plain, biased = TransducerSearch(scorer, 400), TransducerSearch(scorer, 400, bias)
    plain.advance(x)
    expected = max(plain.hypotheses, key=lambda one: plain.hypotheses[one] + total(bias, one))
    assert biased.run(x) == expected != plain.best()


def test_predict_favours_hotwords(recordings, tmp_path):
    model, row = speech.zipformer(tmp_path / "model"), read_jsonl(recordings / "dev.jsonl")[0]
    options = {"hotwords": ["Quiz"], "hotword_score": 5}
    assert "quiz" not in surefoot.load(model, beam=8).predict(row)["text"]
    assert "quiz" in surefoot.load(model, options=options).predict(row)["text"].split()
    with pytest.raises(surefoot.InputError, match="no file"):
        surefoot.load(model, options={"lm": "missing.arpa"})
