import shutil

import pytest
import torch

from other_tools import age, ckpt, cut, flip_value, icefall, icefall_save, names, roles
from surefoot.foreign import detect


@pytest.fixture
def folder(tmp_path):
    return icefall(tmp_path / "exp")


def test_epochs_and_batches_are_ordered_by_their_steps(folder):
    steps = [one["step"] for one in ckpt("ls", folder)["checkpoints"]]
    assert steps == [100, 150, 200, 200, 300, 1000, 1050]
    assert roles(folder) == {"best-valid-loss.pt": ["best"], "checkpoint-1050.pt": ["latest"]}


def test_exports_and_failures_stay_and_are_never_the_latest(folder):
    icefall_save(folder / "bad-model-first-warning-0.pt", 2000)
    torch.save({"model": {"weight": torch.ones(8)}}, folder / "pretrained.pt")
    shutil.copy(folder / "epoch-3.pt", folder / "best-train-loss.pt")
    torch.save({"not": "a model"}, folder / "epoch-0.pt")
    ckpt("prune", folder, "--yes")
    assert " ".join(names(folder)) == (
        "pretrained.pt best-valid-loss.pt best-train-loss.pt checkpoint-1050.pt "
        "bad-model-first-warning-0.pt"
    )
    assert roles(folder)["checkpoint-1050.pt"] == ["latest"]
    assert ckpt("ls", folder)["unknown_files"] == ["epoch-0.pt"]


def test_a_cut_epoch_takes_its_place_by_its_number(folder):
    shutil.copy(folder / "epoch-10.pt", folder / "epoch-11.pt")
    for name in ("epoch-3.pt", "epoch-11.pt"):
        cut(folder / name)
    age(folder)
    ckpt("prune", folder, "--yes")
    assert names(folder) == ["best-valid-loss.pt", "checkpoint-1050.pt", "epoch-11.pt"]


def test_the_best_epoch_stands_in_for_a_damaged_copy_of_it(folder):
    flip_value(folder / "best-valid-loss.pt", torch.full([8], 200.25))
    ckpt("prune", folder, "--yes")
    assert names(folder) == ["best-valid-loss.pt", "epoch-2.pt", "checkpoint-1050.pt"]


def test_one_file_gives_its_model_and_not_the_average(folder):
    reader = detect(folder / "epoch-3.pt")
    (one,) = reader.checkpoints()
    assert (reader.kind, one.step) == ("icefall", 300)
    assert reader.weights(one)["weight"].tolist() == [300.25] * 8
