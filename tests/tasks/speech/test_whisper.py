import json

import numpy as np
import pytest
import soundfile
import torch
import transformers

import surefoot
from surefoot.tasks.speech import metrics
from surefoot.tasks.speech.collate import Batch, pad
from surefoot.tasks.speech.whisper import timing
from tests.support.cli import cli
from tests.support.data import read_jsonl, write_jsonl
from tests.support.tasks import speech


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return speech.whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def rows(recordings):
    found = read_jsonl(recordings / "dev.jsonl")
    return [row for row in found if soundfile.info(row["audio"]).duration < 2.5][:4]


def features(folder, rows):
    sounds = [soundfile.read(row["audio"], dtype="float32")[0] for row in rows]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    return sounds, extractor(sounds, sampling_rate=16_000, return_tensors="pt").input_features


def by_transformers(folder, rows, **options):
    network = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = network.generate(features(folder, rows)[1], **options)
    return [" ".join(one.split()) for one in tokenizer.batch_decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize("options", [{}, {"language": "german", "task": "translate"}])
def test_predict_gives_the_text_of_transformers(folder, rows, options):
    found = surefoot.load(folder, options=options | {"timestamps": True}).predict(rows)
    assert [one["text"] for one in found] == by_transformers(folder, rows, **options)
    assert len({one["text"] for one in found}) > 1
    for one, row in zip(found, rows, strict=True):
        assert 0 < one["words"][-1]["end"] <= soundfile.info(row["audio"]).duration


def test_the_loss_is_that_of_transformers_on_the_text_and_its_end(folder, rows):
    model = surefoot.load(folder, options={"language": "de"}).module
    sounds, given = features(folder, rows[:2])
    texts, tokenizer = ["one", "two <|endoftext|>"], model.units.tokenizer
    targets = [np.array(model.units.encode(text)[0]) for text in texts]
    assert [len(one) for one in targets] == [4, 18]
    batch = Batch(pad(sounds), pad(targets, spare=1), texts)
    found, expected = model.losses(model(batch.inputs), batch)["cross_entropy"], 0
    prompt = ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    for one, tokens in zip(given, targets, strict=True):
        previous = torch.tensor([[*tokenizer.convert_tokens_to_ids(prompt), *tokens]])
        labels = torch.tensor([[-100] * 3 + [*tokens, tokenizer.eos_token_id]])
        mean = model.network(one[None], decoder_input_ids=previous, labels=labels).loss
        expected += mean * (len(tokens) + 1)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("language", "normalizer", "wer"), [("en", "whisper-english", 0), ("de", "whisper-basic", 100)]
)
def test_the_error_rate_names_its_normaliser_and_has_the_raw_one(folder, language, normalizer, wer):
    units = surefoot.load(folder, options={"language": language}).module.units
    counts, _ = metrics.compared(["21 Color!"], ["TWENTY ONE COLOUR"], units)
    expected = {"wer": wer, "normalizer": normalizer, "raw_wer": 100}
    assert metrics.scores(counts).items() >= expected.items()


def test_a_token_is_timed_where_the_decoder_attends():
    weights = torch.full((2, 5, 100), 0.001)
    for row, start in enumerate([0, 10, 50, 62, 90]):
        weights[:, row, start : start + 10] = 0.1
    found = timing.emissions(weights, [7, 8, 9], [1, 1, 1])
    assert [(one.start, one.end) for one in found] == [(10, 20), (50, 60), (62, 72)]


def test_options_that_do_not_apply_are_refused(folder, tmp_path):
    for options, message in (
        ({"language": "fr"}, "does not have"),
        ({"hotwords": ["a"]}, "takes no"),
    ):
        with pytest.raises(surefoot.InputError, match=message):
            surefoot.load(folder, options=options)
    with pytest.raises(surefoot.InputError, match="put the word in quotes"):
        surefoot.load(folder, options={"language": False})  # as YAML reads Norwegian's code
    with pytest.raises(surefoot.InputError, match="are for Whisper"):
        surefoot.load(speech.zipformer(tmp_path / "model"), options={"language": "en"})


@pytest.mark.slow
def test_check_finds_rows_over_the_limits(folder, rows, tmp_path):
    long, wordy = speech.hiss(tmp_path / "long.wav", 80, "one"), rows[0] | {"text": "a" * 43}
    file = write_jsonl(tmp_path / "a.jsonl", [*rows, long, wordy, rows[1] | {"text": "a" * 42}])
    done = cli("check", "--task", "speech", "--model", folder, "--train", file, status=2)
    shown = done.stdout + done.stderr
    assert "a.jsonl:5 (long): It lasts 3.25 s, and Whisper takes 3 s" in shown
    assert "It has 49 tokens with the prompt, and Whisper takes 48" in shown
    assert "a.jsonl:7" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 16])
def test_a_fine_tuned_model_writes_its_own_symbols_in_transformers(folder, rows, tmp_path, lora):
    file = write_jsonl(tmp_path / "a.jsonl", [row | {"text": '"Hi"'} for row in rows])
    settings = {"train.steps": 60, "optim.lr": 0.01, "model.lora": lora, "batch.size": 10}
    data = {"task": "speech", "train": file, "dev": file, "out": tmp_path / "run", "quiet": True}
    if not lora:
        with pytest.raises(surefoot.InputError, match=r"options\.language=en"):
            surefoot.train(**data, model=str(folder), settings=settings)
    settings |= {"options.language": "de", "train.eval_every": 60}
    scores = surefoot.train(**data, model=str(folder), settings=settings)["dev"]
    assert scores.items() >= {"wer": 0, "raw_wer": 0, "normalizer": "whisper-basic"}.items()
    if lora:
        surefoot.export(tmp_path / "run", tmp_path / "merged")
    saved = tmp_path / ("merged" if lora else "run/model")
    assert by_transformers(saved, rows) == ['"Hi"'] * len(rows)
    assert json.loads((saved / "generation_config.json").read_text())["language"] == "de"
    assert (
        surefoot.load(saved, options={"language": "en"}).module.units.normalized("colour")
        == "color"
    )
