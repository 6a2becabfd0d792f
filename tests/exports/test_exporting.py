import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import surefoot
from surefoot.exports import exporting
from surefoot.tasks.model_folder import SavedModel, find_damage
from tests.support.cli import cli
from tests.support.data import snapshot

TEXT = "12 Elm Road, Springfield 90210"


@pytest.mark.parametrize(
    ("dtype", "kind"), [("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)]
)
def test_safetensors_are_the_best_weights_in_that_dtype(trained, tmp_path, dtype, kind):
    before, out = snapshot(trained), tmp_path / "out"
    result = surefoot.export(trained, out, dtype=dtype)
    assert result["bytes"] == sum(map(len, snapshot(out).values()))
    ours, theirs = (load_file(one / "model.safetensors") for one in (trained / "model", out))
    torch.testing.assert_close(theirs, {k: v.to(kind) for k, v in ours.items()}, rtol=0, atol=0)
    found, expected = (surefoot.load(one).predict(TEXT)["spans"] for one in (out, trained))
    assert found == [pytest.approx(span, abs=0.01) for span in expected]
    assert not any(find_damage(out))
    assert (snapshot(trained), list(tmp_path.iterdir())) == (before, [out])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onyx"}, "Did you mean onnx"),
        ({"dtype": "int4"}, "dtype is 'int4'"),
        ({"dtype": "int8"}, "takes no --dtype int8"),
        ({"format": "ctranslate2"}, "Use --format safetensors or onnx or spacy"),
        ({"format": "onnx", "dtype": "fp16"}, "takes no --dtype fp16"),
    ],
)
def test_a_bad_format_or_dtype_is_refused(trained, tmp_path, options, message):
    with pytest.raises(surefoot.InputError, match=message):
        surefoot.export(trained, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_written_over(trained, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    said = json.loads(cli("export", trained, "--out", tmp_path, "--json", status=2).stdout)
    assert "not an empty folder" in said["error"]
    assert list(snapshot(tmp_path).values()) == [b"mine"]
    with pytest.raises(surefoot.InputError, match="inside the model's own folder"):
        surefoot.export(trained, trained / "model/out")
    with pytest.raises(surefoot.InputError, match="holds no model"):
        surefoot.export(tmp_path, tmp_path / "out")


def test_a_missing_library_gives_the_command(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(surefoot.InputError, match=r'needs onnxscript.*install "surefoot\[onnx\]"$'):
        surefoot.export(trained, tmp_path / "out", format="spacy")


def test_a_damaged_model_is_refused(trained, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    with pytest.raises(surefoot.InputError, match="does not match its checksum"):
        surefoot.export(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [model]


def test_a_model_that_is_replaced_midway_is_exported_intact(trained, tmp_path, monkeypatch):
    saved = SavedModel.find(shutil.copytree(trained / "model", tmp_path / "model"))
    newer, copy = saved.load(), exporting._copy
    newer.output.bias.data += 1

    def while_training(folder, target, name):
        copy(folder, target, name)
        if saved.best()["step"] != 999:
            saved.write(newer, {"step": 999})

    monkeypatch.setattr(exporting, "_copy", while_training)
    assert surefoot.export(saved.folder, tmp_path / "out")["step"] == 999
    assert torch.equal(surefoot.load(tmp_path / "out").module.output.bias, newer.output.bias)


def test_the_weights_of_another_task_need_none_of_its_code(trained, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    about = json.loads((model / "surefoot.json").read_text()) | {"task": "absent:Task"}
    (model / "surefoot.json").write_text(json.dumps(about))
    assert surefoot.export(model, tmp_path / "out", dtype="bf16")["task"] == "absent:Task"
    with pytest.raises(surefoot.InputError, match=r"is absent:Task\. Use --format safetensors\."):
        surefoot.export(model, tmp_path / "graph", format="onnx")
