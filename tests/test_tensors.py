from collections import UserDict

import torch

from surefoot.tensors import to_device


class Encoding(UserDict):
    """As the batches of transformers' tokenizers are."""

    @property
    def ids(self):
        return self["ids"]


def test_a_batch_keeps_its_type_on_the_way_to_a_device():
    batch = Encoding(ids=torch.zeros(2), more=[torch.zeros(1), "text"])
    moved = to_device(batch, torch.device("meta"))
    assert moved.ids.is_meta and moved["more"][0].is_meta and moved["more"][1] == "text"
    assert batch.ids.is_cpu
