"""`eval --errors`: the listed errors add up to the score, and no other file is replaced."""

import os
import stat
import sys
from collections import Counter

import jiwer
import pytest
import sacrebleu
from hypothesis import given, strategies
from seqeval.metrics.sequence_labeling import get_entities

import surefoot
from surefoot.commands.evaluate import evaluate
from surefoot.events import ignore
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.speech.metrics import aligned
from surefoot.tasks.tagging.metrics import span_errors
from surefoot.tasks.tagging.schemes import to_iob2
from tests.support.cli import cli
from tests.support.data import address_rows, events, read_jsonl, write_jsonl
from tests.support.tasks import speech

LENIENT = {"guard.max_bad_fraction": 0.5}
ODD_TEXT = "é\u2028\x9b\x1b<b>"


def score(run, files, out, **settings):
    names = [str(file) for file in files]
    return evaluate(SavedModel.find(run), names, LENIENT | settings, "cpu", "fp32", ignore, out)


@given(
    strategies.lists(strategies.tuples(*[strategies.sampled_from(["O", "B-A", "I-A", "B-B"])] * 2))
)
def test_span_errors_are_the_difference_of_seqevals_entities(pairs):
    gold, guess = (to_iob2([pair[side] for pair in pairs]) for side in (0, 1))
    errors = span_errors(["w"] * len(gold), gold, guess)
    truth, found = set(get_entities(gold)), set(get_entities(guess))
    for side, only in ("expected", truth - found), ("predicted", found - truth):
        assert {(e[side], e["start"], e["end"] - 1) for e in errors if e[side]} == only


def test_an_alignment_keeps_its_columns_with_wide_characters():
    assert aligned("東京 sex oh four", "東京 six four") in (
        ["REF: 東京 six *** four", "HYP: 東京 sex oh  four", "          S   I"],
        ["REF: 東京 *** six four", "HYP: 東京 sex oh  four", "          I   S"],
    )


@pytest.mark.slow
def test_tagging_errors_add_up_to_the_scores_and_the_confusions(trained, tmp_path):
    tokens = ["12", "Oak", "Street", ",", "Springfield"]
    (said,) = surefoot.load(trained).predict([{"tokens": tokens}])
    odd = [
        {"id": ODD_TEXT, "tokens": tokens, "tags": ["B-A/B", *said["tags"][1:]]},
        {"tokens": tokens, "tags": ["O"] * 5},
        {"tokens": tokens, "tags": ["-", "-", "-", "O", "B-NEW"]},
        {"text": "12 Oak Street", "spans": [{"start": 4, "end": 6, "label": "INSIDE"}]},
        {"tokens": ["a"], "tags": ["B-X", "B-X"]},
        "{",
    ]
    files = write_jsonl(tmp_path / "a.jsonl", address_rows(100, "dev")), tmp_path / "b.jsonl"
    write_jsonl(files[1], odd)
    scores = score(trained, files, out := tmp_path / "errors.jsonl")
    assert scores == score(trained, files, None)

    listed = read_jsonl(out)
    assert [(one["file"], one["line"]) for one in listed[-6:]] == [
        (str(files[1]), n) for n in range(1, 7)
    ]
    assert listed[-6]["id"] == ODD_TEXT and not {*"\u2028\x9b\x1b"} & {*out.read_text("utf-8")}
    (wrong_label,) = listed[-6]["errors"]
    assert (wrong_label["kind"], wrong_label["text"], wrong_label["end"]) == (
        "mislabelled",
        "12",
        1,
    )
    assert [one["excluded"] for one in listed[-2:]] == [False, True]
    spans = [span for one in listed for span in one.get("errors", ())]
    kinds = Counter(span["kind"] for span in spans)
    correct = scores["entities"] - kinds["missed"] - kinds["mislabelled"]
    assert len(kinds) == 3
    assert 100 * correct / scores["entities"] == pytest.approx(scores["recall"])
    predicted = correct + kinds["spurious"] + kinds["mislabelled"]
    assert 100 * correct / predicted == pytest.approx(scores["precision"])
    confusions = {(one["expected"], one["predicted"]): one["count"] for one in scores["confusions"]}
    assert confusions == Counter((span["expected"], span["predicted"]) for span in spans)


@pytest.mark.slow
def test_only_a_list_of_errors_is_replaced(trained, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"tokens": ["12", "Oak"], "tags": ["B-NEW", "O"]}, *address_rows(5)]
    )
    data.chmod(0o600)
    out = tmp_path / "errors.jsonl"
    for _ in range(2):
        assert "lists them" in cli("eval", trained, data, "--errors", out).stderr
    assert sys.platform == "win32" or stat.S_IMODE(out.stat().st_mode) == 0o600
    (noted := tmp_path / "noted.jsonl").write_bytes(out.read_bytes() + b"check line 1\n")
    (binary := tmp_path / "binary").write_bytes(b"\xff\xfe")
    (link := tmp_path / "link").symlink_to(out)
    for theirs in data, noted, binary, link:
        before = theirs.read_bytes()
        with pytest.raises(surefoot.InputError, match="Surefoot did not write it"):
            score(trained, [data], theirs)
        assert theirs.read_bytes() == before
    for nowhere in tmp_path, tmp_path / "missing/errors.jsonl":
        with pytest.raises(surefoot.InputError, match="Name a file in a folder"):
            score(trained, [data], nowhere)
    with pytest.raises(surefoot.InputError, match="would be read as data"):
        score(trained, [tmp_path], tmp_path / "new.jsonl")
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


@pytest.mark.slow
def test_speech_errors_add_up_and_stay_with_their_rows(recordings, tmp_path):
    settings = {"train.steps": 2, "batch.size": 10, "options.units": "characters"}
    settings |= {"report.ranking_time": 1000, "options.loss": "transducer"}
    settings |= {"optim.lr": 1e-9}  # an untrained transducer says something else for each row
    data = {"train": recordings / "dev.jsonl", "dev": recordings / "dev.jsonl", "workers": 1}
    surefoot.train(
        task="speech", **data, out=(run := tmp_path / "run"), settings=settings, quiet=True
    )
    losses = [row["loss"] for row in events(run, "ranking")[0]["rows"]]
    assert losses == sorted(losses, reverse=True) and len(set(losses)) == len(losses) > 5

    rows = read_jsonl(recordings / "dev.jsonl")[:6]
    too_short = speech.hiss(tmp_path / "short.wav", 3, rows[0]["text"])  # it has no loss
    rows += [too_short, {"audio": "missing.wav", "text": "one two"}]
    test = write_jsonl(tmp_path / "test.jsonl", rows)
    scores = score(run, [test], out := tmp_path / "errors.jsonl")
    listed = read_jsonl(out)
    said = [one["text"] for one in surefoot.load(run).predict(rows[:-1])] + [""]
    assert len(set(said)) > 2
    assert [(one["expected"], one["predicted"]) for one in listed] == [
        (row["text"], text) for row, text in zip(rows, said, strict=True)
    ]
    for kind in "substitutions", "deletions", "insertions":
        assert sum(one[kind] for one in listed) == scores[kind]
        assert sum(one["alignment"][2].count(kind[0].upper()) for one in listed) == scores[kind]
    assert scores["wer"] == pytest.approx(100 * jiwer.wer([row["text"] for row in rows], said))


@pytest.mark.slow
def test_seq2seq_errors_have_sentence_scores_and_give_the_corpus_score(sentences, tmp_path):
    settings = {"train.steps": 30, "train.eval_every": 30, "options.max_target_length": 12}
    data = {"train": sentences / "dev.jsonl", "dev": sentences / "dev.jsonl", "workers": 1}
    settings |= {"options.beam": 1, "report.ranking_time": 1000}
    surefoot.train(
        task="seq2seq", **data, out=(run := tmp_path / "run"), settings=settings, quiet=True
    )
    rows = read_jsonl(sentences / "dev.jsonl")
    worst = events(run, "ranking")[0]["rows"][0]
    assert worst["sample"]["expected"] == rows[worst["line"] - 1]["target"]

    rows = rows[:8]
    rows[2]["target"] = surefoot.load(run).predict(rows[2]["source"])["target"]
    scores = score(
        run, [write_jsonl(tmp_path / "test.jsonl", rows)], out := tmp_path / "errors.jsonl"
    )
    listed = {one["line"]: one for one in read_jsonl(out)}
    assert list(listed) == [1, 2, 4, 5, 6, 7, 8]
    for line, one in listed.items():
        assert (one["input"], *one["expected"]) == (
            rows[line - 1]["source"],
            rows[line - 1]["target"],
        )
        pair = one["predicted"], one["expected"]
        assert one["bleu"] == pytest.approx(sacrebleu.sentence_bleu(*pair).score)
        assert one["chrf"] == pytest.approx(sacrebleu.sentence_chrf(*pair).score)
    assert (100 + sum(one["rougeL"] for one in listed.values())) / 8 == pytest.approx(
        scores["rougeL"]
    )
    references = [row["target"] for row in rows]
    outputs = [listed[n]["predicted"] if n in listed else references[n - 1] for n in range(1, 9)]
    assert sacrebleu.corpus_bleu(outputs, [references]).score == pytest.approx(scores["bleu"])
