import pytest
from torch import nn

from surefoot import InputError
from surefoot.run.freezing import freeze


def frozen_by(*patterns):
    layers = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(11))
    encoder = nn.ModuleDict({"embed": nn.Embedding(5, 2), "layers": layers})
    model = nn.ModuleDict({"encoder": encoder, "head": nn.Linear(2, 5)})
    model.head.weight = encoder.embed.weight
    (said,) = freeze(model, patterns)
    names = [name for name, one in model.named_parameters() if not one.requires_grad]
    return [name.removeprefix("encoder.").removesuffix(".weight") for name in names], said[
        "message"
    ]


def test_a_name_matches_whole_parts_and_takes_wildcards():
    assert frozen_by("layers.1")[0] == ["layers.1"]
    assert frozen_by("encoder.layers.[0-1]", "bias")[0] == ["layers.0", "layers.1", "head.bias"]


@pytest.mark.parametrize("part", ["encoder", "encoder.*"])
def test_a_tied_weight_is_frozen_only_when_it_is_named(part):
    names, message = frozen_by(part)
    assert "embed" not in names and "encoder.embed.weight still trains" in message
    names, message = frozen_by(part, "embed")
    assert "embed" in names and "5 of 59 parameters train" in message


def test_a_name_that_matches_nothing_or_everything_is_refused():
    with pytest.raises(InputError, match="Did you mean encoder"):
        frozen_by("encodr")
    with pytest.raises(InputError, match="no weight to train"):
        frozen_by("encoder", "head")
