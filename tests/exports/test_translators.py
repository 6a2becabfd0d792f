import json
from dataclasses import replace

import ctranslate2
import pytest
import tokenizers
import torch
import transformers
from ctranslate2.converters import TransformersConverter

import surefoot
from surefoot.exports import ctranslate2 as ctranslate2_export
from surefoot.fp16 import hf_model, repair
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.registry import TaskConfig
from surefoot.tasks.seq2seq.demo_data import pairs
from surefoot.tasks.seq2seq.presets import PRESETS
from surefoot.tasks.vocab import files
from tests.support.cli import ROOT
from tests.support.tasks import seq2seq

SOURCES = [pair["source"] for pair in pairs(8, 5)]
SOURCES.append(" ".join(SOURCES))
OPTIONS = {"beam": 1, "max_source_length": 16, "max_target_length": 8, "prefix": "the"}


def translate_as_documented(out, sources):
    """Run the example in docs/export.md."""
    blocks = (ROOT / "docs/export.md").read_text().split("```")
    example = next(block for block in blocks if "translate_batch(" in block)
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out.parent)
        exec(example.removeprefix("python"), names)
    assert isinstance(names["translator"], ctranslate2.Translator)
    return names["translate"](sources)


def save(folder, recipe, spec, model):
    SavedModel(folder / "model", recipe, spec).write(model, None)
    return folder / "model"


def fine_tuned(folder, kind, plant=None, beam=1):
    """Its weights are random, and large enough for the output to depend on the input."""
    source = seq2seq.pretrained(folder / "source", kind.replace("mbart", "bart"), plant)
    if kind in ("bart", "mbart", "marian"):
        about = json.loads((source / "config.json").read_text()) | {"init_std": 0.5}
        if kind == "marian":
            words = ["</s>", "<unk>", *seq2seq.WORDS, "<pad>"]
            about |= dict.fromkeys(["pad_token_id", "decoder_start_token_id"], len(words) - 1)
            about |= dict.fromkeys(["vocab_size", "decoder_vocab_size"], len(words))
            about |= {"eos_token_id": 0, "scale_embedding": True, "init_std": 0.3}
            word_tokenizer(words).save_pretrained(source)
        del about["model_type"], about["architectures"]
        network = transformers.AutoModelForSeq2SeqLM.from_config(
            transformers.AutoConfig.for_model(kind, **about)
        )
        network.get_input_embeddings().weight.data[about["pad_token_id"]] = torch.randn(32) * 0.3
        if kind == "marian":
            network.generation_config.bad_words_ids = [[about["pad_token_id"]]]
        else:
            network.generation_config.forced_bos_token_id = 1
        network.save_pretrained(source)
    recipe = TaskConfig("seq2seq", OPTIONS | {"model": str(source), "beam": beam})
    spec = recipe.create().describe_pretrained(str(source))
    return save(folder, recipe, spec, recipe.create().build(spec))


def word_tokenizer(words):
    numbers = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    ending = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 0)])
    backend.post_processor = ending
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def from_scratch(folder, spare_rows=0):
    torch.manual_seed(0)
    vocabulary = files.of("words", seq2seq.WORDS)
    vocabulary["rows"] = len(vocabulary["tokens"]) + spare_rows
    recipe = TaskConfig("seq2seq", OPTIONS)
    spec = {"preset": PRESETS["tiny"], "dropout": None, "vocabulary": vocabulary}
    model = recipe.create().build(spec)
    for name, weight in model.named_parameters():
        weight.data *= 4 if "proj.weight" in name or "fc" in name else 1
    return save(folder, recipe, spec, model)


def assert_same(model, out):
    expected = [one["target"] for one in surefoot.load(model).predict(SOURCES)]
    assert len(set(expected)) > 1
    assert translate_as_documented(out, SOURCES) == expected
    assert [one["target"] for one in surefoot.load(out).predict(SOURCES)] == expected


@pytest.mark.parametrize("spare_rows", [0, 3])
@pytest.mark.slow
def test_a_preset_translates_the_same(tmp_path, spare_rows):
    model = from_scratch(tmp_path, spare_rows)
    surefoot.export(model, tmp_path / "out", format="ctranslate2")
    assert_same(model, tmp_path / "out")


@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "mt5", "bart", "mbart", "marian"])
@pytest.mark.slow
def test_a_fine_tuned_model_translates_the_same(tmp_path, kind):
    model = fine_tuned(tmp_path, kind)
    surefoot.export(model, tmp_path / "out", format="ctranslate2")
    assert_same(model, tmp_path / "out")


def test_a_beam_search_ends_as_ctranslate2s_does(tmp_path):
    torch.manual_seed(0)
    saved = SavedModel.find(fine_tuned(tmp_path, "bart", beam=3))
    model = saved.load()
    model.network.final_logits_bias[0, model.tokenizer.eos_token_id] = 4  # so that outputs end
    model.network.generation_config.forced_eos_token_id = None
    saved.write(model, None)
    surefoot.export(saved.folder, tmp_path / "out", format="ctranslate2")
    assert_same(saved.folder, tmp_path / "out")


@pytest.mark.slow
def test_a_repair_for_fp16_stays_in(tmp_path):
    model, repaired = fine_tuned(tmp_path, "t5-v1.1", "after"), tmp_path / "repaired"
    assert repair.repair(hf_model.load(str(model), None, {}), repaired)["stream_factor"] < 1
    surefoot.export(repaired, tmp_path / "out", format="ctranslate2")
    assert "fp16_repair" in json.loads((tmp_path / "out/config.json").read_text())
    assert_same(model, tmp_path / "out")


@pytest.mark.slow
def test_half_weights_come_with_a_warning_until_the_model_is_repaired(tmp_path):
    saved = SavedModel.find(fine_tuned(tmp_path, "t5"))
    saved = replace(saved, spec=saved.spec | {"fp16_factors": {f"{seq2seq.ATTENTION}.o": 0.5}})
    saved.write(saved.load(), None)
    (note,) = surefoot.export(saved.folder, tmp_path / "half", dtype="fp16")["notes"]
    assert "surefoot fp16 repair" in note
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "half")
    assert network.dtype == torch.float16
    repair.repair(hf_model.load(str(saved.folder), None, {}), tmp_path / "repaired")
    assert not surefoot.export(tmp_path / "repaired", tmp_path / "out", dtype="fp16")["notes"]


@pytest.mark.slow
def test_an_export_that_would_translate_differently_is_not_written(tmp_path, monkeypatch):
    def norms_only(network, _):
        network.config.normalize_before, network.config.normalize_embedding = True, False

    monkeypatch.setattr(ctranslate2_export, "_adapt_for_converter", norms_only)
    model = from_scratch(tmp_path)
    with pytest.raises(surefoot.InputError, match="CTranslate2 does not compute what this model"):
        surefoot.export(model, tmp_path / "out", format="ctranslate2")
    assert list(tmp_path.iterdir()) == [model]


def test_a_marian_with_another_vocabulary_is_refused(tmp_path):
    model = seq2seq.pretrained(tmp_path / "model", "marian")
    with pytest.raises(surefoot.InputError, match="only if <pad> is its last token"):
        surefoot.export(model, tmp_path / "out", format="ctranslate2")


@pytest.mark.slow
def test_an_int8_export_is_smaller_and_predict_gives_its_outputs(tmp_path):
    model, out = from_scratch(tmp_path), tmp_path / "out"
    surefoot.export(model, out, format="ctranslate2", dtype="int8")
    assert (out / "model.bin").stat().st_size < (out / "model.safetensors").stat().st_size / 2
    loaded = surefoot.load(out)
    loaded.module.passes = None  # so that the fp32 weights cannot be what translates
    targets = [one["target"] for one in loaded.predict(SOURCES)]
    assert targets == translate_as_documented(out, SOURCES) and len(set(targets)) > 1
    with pytest.raises(surefoot.InputError, match="is an int8 export"):
        surefoot.export(out, tmp_path / "again")


@pytest.mark.slow
def test_ctranslate2s_converter_still_takes_an_export(tmp_path):
    surefoot.export(fine_tuned(tmp_path, "t5"), tmp_path / "first", format="ctranslate2")
    converter = TransformersConverter(
        str(tmp_path / "first"), copy_files=["tokenizer.json", "decoding.json"]
    )
    converter.convert(str(tmp_path / "out"))
    expected = [one["target"] for one in surefoot.load(tmp_path / "model").predict(SOURCES)]
    assert translate_as_documented(tmp_path / "out", SOURCES) == expected
