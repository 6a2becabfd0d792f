from types import SimpleNamespace

import pytest

import toy
from helpers import write_jsonl
from surefoot.events import ignore
from surefoot.tasks.registry import Reading
from surefoot.training.config import read_settings
from surefoot.training.inputs import Inputs, open_cache
from surefoot.training.job import make_job, remarks


@pytest.mark.parametrize(
    ("patterns", "files", "suspects"),
    [
        ("a", "a/train.source a/val.source a/test.source", "a/val.source a/test.source"),
        ("a/*", "a/eng.train a/eng.testa a/extra.txt", "a/eng.testa"),
        ("a", "a/train/1.jsonl a/Dev/1.jsonl", "a/Dev/1.jsonl"),
        ("test", "test/train.jsonl test/more.jsonl test/latest.jsonl", ""),
        ("train", "train/test1.jsonl train/test2.jsonl", ""),
        ("train.en dev", "train.en dev.en", ""),
        ("train.jsonl dev.jsonl", "train.jsonl dev.jsonl", ""),
    ],
)
def test_dev_and_test_files_are_suspect_unless_they_were_named(patterns, files, suspects):
    corpus = SimpleNamespace(entries=[SimpleNamespace(file=file) for file in files.split()])
    assert Inputs({"train": corpus}, {}).meant_for_scoring(patterns.split()) == suspects.split()


def read(given, cache):
    return Inputs.of_run(given, cache, lambda _: Reading(given.recipe, None, None))


def test_a_run_says_that_it_trains_on_a_test_file(tmp_path):
    for name in "train", "test":
        write_jsonl(tmp_path / f"{name}.jsonl", toy.rows(50))
    given = read_settings(None, {}, task="toy:Line", train=tmp_path, workers=1)
    with open_cache(given, ignore) as cache:
        inputs = read(given, cache)
        said = {one["code"]: one for one in remarks(make_job(given, inputs, cache, {}), inputs)}
    assert said["test-among-train"]["files"] == [str(tmp_path / "test.jsonl")]


@pytest.mark.parametrize("task", [None, "tagging"])
def test_data_of_no_use_names_the_task_if_the_user_did_not(tmp_path, task):
    data = write_jsonl(tmp_path / "train.jsonl", [{"source": "a", "target": "b"}])
    given = read_settings(None, {}, task=task, train=data, workers=1)
    with open_cache(given, ignore) as cache:
        inputs = read(given, cache)
        whole, brief = (" ".join(inputs.obstacles(0.05, shown)) for shown in (False, True))
    assert ("--task seq2seq or speech" in whole) == (task is None)
    assert "surefoot check" in whole and "surefoot check" not in brief
