"""The task from the command line."""

import json
import shutil

import pytest
import transformers

import surefoot
from surefoot.checkpoints.store import Store
from surefoot.tasks.seq2seq.demo_data import pairs
from tests.support.cli import cli, flags, start, wait_until
from tests.support.data import close_to, events, read_jsonl, write_jsonl
from tests.support.tasks import seq2seq

pytestmark = pytest.mark.slow

SHORT = {"options.max_target_length": 16, "options.beam": 1}


@pytest.fixture
def train(sentences, tmp_path):
    def command(settings, *more, out="run", task="seq2seq", data=None, status=0):
        given = ["--train", data or sentences / "train.jsonl", "--dev", sentences / "dev.jsonl"]
        given += ["--task", task, "--out", tmp_path / out, "--json", *flags(settings), *more]
        return json.loads(cli("train", *given, status=status).stdout)

    return command


def test_the_demo_learns_and_stock_transformers_gives_its_predictions(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # on a busy machine, threads spin as they wait
    summary = json.loads(
        cli("demo", tmp_path, "--task", "seq2seq", "--rows", 2000, "--json").stdout
    )
    assert summary["dev"]["bleu"] > 20
    run = tmp_path / "run"
    scored = json.loads(cli("eval", run, tmp_path / "dev.jsonl", "--json").stdout)
    assert summary["dev"] == close_to(scored)
    results = cli("predict", run, tmp_path / "new.txt", "--beam", 2).stdout.splitlines()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "model")
    text_tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    for result in map(json.loads, results):
        ids = model.generate(**text_tokenizer(result["source"], return_tensors="pt"), num_beams=2)
        assert text_tokenizer.decode(ids[0], skip_special_tokens=True) == result["target"] != ""
    assert len(results) == 3


def test_one_batch_has_one_gradient_however_it_is_split(train, tmp_path):
    folder = seq2seq.pretrained(tmp_path / "t5", "t5")
    data, steps = write_jsonl(tmp_path / "a.jsonl", seq2seq.uneven_pairs()), []
    for name, cut in seq2seq.CUTS.items():
        given = {"out": name, "data": data, "task": "tests.support.tasks.seq2seq:ByPairs"}
        assert train(seq2seq.ONE_STEP | cut, "--model", folder, **given)["examples"] == 8
        steps.append(seq2seq.moved(tmp_path / name, folder))
    assert all(0 < (step - steps[0]).norm() < 1e-5 * steps[0].norm() for step in steps[1:])


@pytest.mark.parametrize("plant", seq2seq.PLANTS)
def test_a_t5_that_overflows_trains_in_fp16(train, tmp_path, plant):
    folder = seq2seq.pretrained(tmp_path / "t5", "mt5" if plant == "before" else "t5-v1.1", plant)
    settings = SHORT | {"precision.dtype": "fp16", "train.steps": 20, "optim.lr": 0.003}
    summary = train(settings | {"train.eval_every": 10}, "--model", folder)
    first, second = (entry["scores"]["loss"] for entry in events(tmp_path / "run", "evaluation"))
    assert second < first and not summary["excluded"]
    if plant != "scores":
        assert summary["incidents"].keys() <= {"loss-scale"}
        loaded = surefoot.load(tmp_path / "run", dtype="fp16")
        assert "target" in loaded.predict("The cat sees the dog.")


def test_faults_are_named_and_fixed_on_two_workers(train, tmp_path):
    rows = list(pairs(600, 0))
    for line, name in {7: "loss", 300: "gradient", 450: "huge"}.items():
        rows[line - 1]["id"] = name
    settings = {"options.at": 30, "options.marker": tmp_path / "m", "precision.dtype": "fp16"}
    settings |= {"options.event": "nan-weights"}
    settings |= {"train.epochs": 2, "batch.size": 512, "optim.lr": 0.003, "memory.limit": "3GB"}
    folder, data = seq2seq.pretrained(tmp_path / "t5", "t5"), tmp_path / "a.jsonl"
    more = "--model", folder, "--workers", 2
    summary = train(
        settings, *more, task="tests.support.tasks.seq2seq:Faulty", data=write_jsonl(data, rows)
    )
    found = sorted((p["line"], p["code"]) for p in read_jsonl(tmp_path / "run/quarantine.jsonl"))
    assert found == [(7, "loss-not-finite"), (300, "gradient-not-finite"), (450, "too-large")]
    assert summary["incidents"]["diverged"] == 1 and summary["dev"]["loss"] < 5


def test_a_moved_run_resumes_to_the_same_bits_without_its_pretrained_model(train, tmp_path):
    folder = seq2seq.pretrained(tmp_path / "t5", "t5-v1.1", "after")
    settings = SHORT | {"train.steps": 12, "checkpoints.every": 4, "checkpoints.keep_last": 9}
    settings |= {"precision.dtype": "fp16", "optim.name": "adafactor", "options.sampling": 0.5}
    settings |= {"optim.schedule": "inverse-sqrt", "options.metric": "chrf", "train.eval_every": 4}
    unbroken = train(settings, "--model", folder)
    assert events(tmp_path / "run", "progress")[-1]["sampling_probability"] == 0.5 * (11 / 12)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    for gone in folder, *(tmp_path / "moved/checkpoints" / f"step-{n:08}" for n in (8, 12)):
        shutil.rmtree(gone)
    cold = {"data.cache_dir": tmp_path / "cold"}
    resumed = train(settings | cold, "--model", folder, out="moved")
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]


def test_a_changed_target_file_is_read_again_and_unequal_ones_are_refused(tmp_path):
    for side in ("source", "target"):
        (tmp_path / f"a.{side}").write_text("".join(p[side] + "\n" for p in pairs(50, 0)))
    command = ["check", "--task", "seq2seq", "--train", tmp_path / "a", "--json"]
    command += ["--model", seq2seq.pretrained(tmp_path / "t5", "t5"), *flags(SHORT)]
    assert json.loads(cli(*command).stdout)["splits"]["train"]["examples"] == 50
    (tmp_path / "a.target").write_text("Eins\n")
    (problem,) = json.loads(cli(*command, status=2).stdout)["problems"]
    assert "It has 50 lines" in problem["message"] and "a.target has 1." in problem["message"]


def test_a_model_is_found_by_its_name_in_the_hub_cache(train, tmp_path, monkeypatch):
    stored = tmp_path / "hub/models--some--t5"
    seq2seq.pretrained(stored / "snapshots" / ("a" * 40), "t5")
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert train(SHORT | {"train.steps": 2}, "--model", "some/t5")["steps"] == 2
    assert "some/t6" in train({}, "--model", "some/t6", out="other", status=2)["error"]


def test_bad_models_and_empty_data_are_refused(train, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    assert "no encoder-decoder" in train({}, "--model", tmp_path / "bert", status=2)["error"]
    empty = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    assert 'has no "source"' in train({}, data=empty, status=2)["error"]
    assert not (tmp_path / "run").exists()


LSTM = "tests.support.tasks.seq2seq:SmallLstm"


def test_the_lstm_learns_resumes_to_the_same_bits_and_takes_new_words(train, sentences, tmp_path):
    settings = {"train.steps": 150, "checkpoints.every": 50, "checkpoints.keep_last": 9}
    settings |= {"optim.lr": 0.02, "batch.size": 512, "parallel.workers": 1, "parallel.threads": 1}
    unbroken, run = train(settings, task=LSTM), tmp_path / "run"
    first, *_, last = (entry["scores"]["loss"] for entry in events(run, "evaluation"))
    assert last < first / 2 and not unbroken["incidents"]
    data = "--train", sentences / "train.jsonl", "--dev", sentences / "dev.jsonl"
    killed = start("train", *data, "--task", LSTM, "--out", tmp_path / "killed", *flags(settings))
    wait_until((tmp_path / "killed/checkpoints/step-00000050").exists, killed)
    killed.kill()
    killed.communicate()
    assert not (tmp_path / "killed/summary.json").exists()
    assert train(settings, task=LSTM, out="killed")["weights_sha256"] == unbroken["weights_sha256"]

    (tmp_path / "words.txt").write_text("Zebrastreifen\n")
    change = "ckpt", "update-vocab", run, "--vocab", tmp_path / "words.txt", "--task", LSTM
    assert json.loads(cli(*change, "--out", tmp_path / "new", "--json").stdout)["added"] == 1
    sources = [pair["source"] for pair in pairs(5, 9)]
    before, after = (surefoot.load(one, task=LSTM) for one in (run, tmp_path / "new"))
    assert before.predict(sources) == after.predict(sources)


@pytest.mark.parametrize("mode", ["sharded", "local", "async"])
def test_the_lstm_trains_in_every_mode_with_a_frozen_encoder(train, tmp_path, mode):
    settings = {"train.steps": 12, "train.eval_every": 4, "parallel.local_steps": 2}
    settings |= {"parallel.mode": mode, "model.freeze": "encoder", "optim.lr": 0.02}
    settings |= {"checkpoints.every": 4, "checkpoints.keep_last": 9}
    assert not train(settings, "--workers", 2, task=LSTM)["incidents"]
    store = Store(tmp_path / "run/checkpoints")
    first, last = (store.load(store.steps()[at], "model") for at in (0, -1))
    assert {name for name in first if first[name].equal(last[name])} == {
        name for name in first if ".encoder." in name
    }


def test_check_finds_pairs_that_are_not_translations_and_predict_scores_them(tmp_path):
    rows = [[pair["source"], pair["target"]] for pair in pairs(200, 0)]
    rows[4] = [rows[4][0] + " " + rows[5][0]] * 2
    rows[9][1] = " ".join([rows[9][1]] * 9)
    rows[20] = ["", ""]
    for side, lines in zip(("source", "target"), zip(*rows, strict=True), strict=True):
        (tmp_path / f"a.{side}").write_text("\n".join(lines))
    model = seq2seq.pretrained(tmp_path / "t5", "t5")
    command = ["check", "--task", "seq2seq", "--train", tmp_path / "a", "--json", "--model", model]

    def problems(settings):
        found = json.loads(cli(*command, *flags(settings)).stdout)["problems"]
        return {(one["line"], one["code"]) for one in found}

    assert problems({"options.prefix": "The"}) == {(5, "identical-sides"), (10, "length-ratio")}
    dropping = {"options.long_pairs": "drop", "options.max_target_length": 32}
    assert problems(dropping) == {(5, "identical-sides"), (10, "filtered")}
    lines = cli("predict", model, tmp_path / "a.target", "--set", "options.score=true").stdout
    results = [json.loads(line) for line in lines.splitlines()]
    assert [[one["source"], one["target"]] for one in results] == rows
    assert all(one["score"] < 0 for one in results)


def test_an_option_for_predict_is_refused_in_training_and_the_other_way_round(train, tmp_path):
    said = train({"options.sampling_temperature": 2}, status=2)["error"]
    assert "is not for training" in said and not (tmp_path / "run").exists()
    with pytest.raises(surefoot.InputError, match="sampling_topk"):
        surefoot.load(seq2seq.pretrained(tmp_path / "t5", "t5"), options={"sampling": 0.9})
