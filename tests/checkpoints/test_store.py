import json
import math

import pytest
import torch

from surefoot.checkpoints import store as storing
from surefoot.checkpoints.store import Store
from surefoot.errors import InputError


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    for step in (1, 2):
        store.save(step, {"model": {"w": torch.full((4,), step)}, "state": {"step": step}})
    return store


def test_nested_state_comes_back_exactly(tmp_path):
    shared = torch.randn(4, 3)
    plain = {0: (0.9, None), "a": [math.inf, "x", True], "tensor": 0.1 + 0.2}
    Store(tmp_path).save(7, {"part": {"one": shared, "tied": shared, "view": shared.T, **plain}})
    loaded = Store(tmp_path).load(7, "part")
    assert loaded["one"] is loaded.pop("tied")
    assert torch.equal(loaded.pop("one"), shared)
    assert torch.equal(loaded.pop("view"), shared.T)
    assert loaded == plain


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "state.json", "manifest.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damage_falls_back_to_the_checkpoint_before(store, name, harm):
    file = store.path(2) / name
    content = bytearray(file.read_bytes())
    content[-20] ^= 1
    file.write_bytes(content if harm == "flip" else content[:5])
    if harm == "delete":
        file.unlink()
    step, damaged = store.newest_whole()
    assert (step, list(damaged)) == (1, [2])


def test_with_none_whole_it_refuses(store):
    for step in (1, 2):
        (store.path(step) / "state.json").write_text("{}")
    with pytest.raises(InputError, match=r"Every checkpoint .* --fresh"):
        store.newest_whole()


def test_a_later_format_is_not_taken_for_damage(store):
    manifest = store.path(2) / "manifest.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="Upgrade Surefoot"):
        store.newest_whole()


def test_an_unfinished_save_does_not_exist(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storing, "publish", lambda *_: None)
        store.save(3, {"state": {}})
    assert store.steps() == [1, 2]
    store.save(3, {"state": {}})
    assert sorted(path.name for path in store.folder.iterdir()) == [
        f"step-{n:08}" for n in (1, 2, 3)
    ]


def test_pruning_keeps_the_last_and_the_named(store):
    for step in (3, 4):
        store.save(step, {"state": {}})
    store.prune(2, also_keep=[1])
    assert store.steps() == [1, 3, 4]
