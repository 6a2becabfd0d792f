import pytest
import torch
from torch.nn import functional

from surefoot.utils import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def on_any_cpu(monkeypatch):
    monkeypatch.setattr(linear, "_onednn_is_faster", lambda: True)


def uses_onednn(output):
    return any("_Linear" in type(node).__name__ for node, _ in output.grad_fn.next_functions)


@pytest.mark.parametrize("frozen", [None, "input", "weight"])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(128, 384, True), (384, 128, False)])
def test_the_output_and_the_gradients_are_torchs(inputs, outputs, bias, frozen):
    torch.manual_seed(0)
    layer, x = linear.Linear(inputs, outputs, bias), torch.randn(300, 3, inputs).transpose(0, 1)
    x.requires_grad_(frozen != "input")
    layer.weight.requires_grad_(frozen != "weight")
    ours, expected = layer(x), functional.linear(x, layer.weight, layer.bias)
    assert uses_onednn(ours)
    trained = [one for one in (x, *layer.parameters()) if one.requires_grad]
    weights = torch.randn_like(ours)
    gradients = (torch.autograd.grad(one, trained, weights) for one in (ours, expected))
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-5)


def test_small_products_and_autocast_are_left_to_torch():
    layer = linear.Linear(128, 384)
    assert not uses_onednn(layer(torch.randn(1, 10, 128)))
    assert not uses_onednn(linear.Linear(16, 48)(torch.randn(1, 100_000, 16)))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.randn(1, 900, 128)).dtype == torch.bfloat16
