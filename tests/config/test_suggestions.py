import pytest

from surefoot.config import suggestions
from surefoot.config.loader import read_settings
from surefoot.config.schema import Settings
from surefoot.errors import InputError, did_you_mean
from surefoot.tasks.registry import BUILT_IN, TaskConfig


def refusal(key):
    with pytest.raises(InputError, match=f"There is no setting {key}. ") as raised:
        read_settings(None, {key: 1})
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "meant"),
    {
        "optim.learning_rate": "optim.lr",
        "learning_rate": "optim.lr",
        "optimizer.lr": "optim.lr",
        "learning_rte": "optim.lr",
        "batch_size": "batch.size",
        "train.batch_size": "batch.size",
        "num_epochs": "train.epochs",
        "trainer.max_steps": "train.steps",
        "warmup_steps": "optim.warmup",
        "gradient_accumulation_steps": "batch.micro",
        "max_grad_norm": "optim.clip_norm",
        "fp16": "precision.dtype",
        "train.seed": "seed",
        "output_dir": "out",
        "num_workers": "parallel.workers",
        "checkpoint.every": "checkpoints.every",
        "memory.limt": "memory.limit",
        "option.window": "options.window",
        "num_beams": "options.beam",
    }.items(),
)
def test_a_typo_or_another_trainers_name_gets_our_setting(name, meant):
    assert f"Did you mean {meant}?" in refusal(name)


@pytest.mark.parametrize(
    "name",
    ["optim.eps", "optim.momentum", "model.size", "logging_steps", "run_name"],
)
def test_a_setting_that_we_lack_gets_no_guess(name):
    assert "Did you mean" not in refusal(name)


def test_the_hint_lists_the_section_or_says_where_a_value_would_differ():
    assert "That section has: batch.size, batch.micro." in refusal("batch.shuffle")
    assert "a fraction of training" in refusal("warmup_steps")


def test_every_setting_that_can_be_suggested_exists():
    options = {key for task in BUILT_IN for key in TaskConfig(task, {}).settings()}
    assert {*suggestions._SYNONYMS, *suggestions.CAVEATS} <= {*Settings().flat(), *options}


@pytest.mark.parametrize(
    ("name", "choices", "said"),
    [
        ("float16", ["fp32", "bf16", "fp16"], "Did you mean fp16?"),
        ("FP16", ["fp32", "bf16", "fp16"], "Did you mean fp16?"),
        ("asr", BUILT_IN, "Did you mean speech?"),
        ("options.num_beams", ["options.beam", "options.prefix"], "Did you mean options.beam?"),
        ("rouge", ["rouge1", "rouge2", "bleu"], "Did you mean rouge1 or rouge2?"),
        ("fp64", ["fp32", "fp16"], "The choices are: fp16, fp32."),
        ("cer", ["wer", "loss"], "The choices are: loss, wer."),
        ("min_source_length", ["max_source_length"], "The choices are: max_source_length."),
        ("gpu", ["fp32"], "The choices are: fp32."),
        ("", [], "The choices are: none."),
    ],
)
def test_a_choice_is_suggested_only_for_a_synonym_or_a_typo(name, choices, said):
    assert did_you_mean(name, choices) == said
