import copy

import pytest
import torch
from torch import nn

from surefoot.config.schema import Optim
from surefoot.optim.optimizer import Optimizer

RATES = {"lr": 0.1, "sparse_lr": 0.5, "sparse_eps": 1e-3}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_steps_match_torchs_own_optimizers(name, dtype):
    """With one column, Adagrad by rows is plain Adagrad."""
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(20, 1, sparse=True), nn.Linear(1, 3)).to(dtype)
    theirs = copy.deepcopy(ours)
    optimizer, peers = (
        Optimizer.of(ours, Optim(name=name, beta1=0.8, beta2=0.9, **RATES)),
        [torch.optim.SGD(theirs.parameters(), 0.05)],
    )
    if name == "adamw":
        groups = [{"params": [theirs[1].weight]}, {"params": [theirs[1].bias], "weight_decay": 0}]
        peers = [
            torch.optim.AdamW(groups, 0.05, (0.8, 0.9)),
            torch.optim.Adagrad([theirs[0].weight], 0.25, eps=1e-3),
        ]
    for _ in range(10):
        rows = torch.randint(15, (8,))
        for model in (ours, theirs):
            model(rows).square().mean().backward()
        optimizer.set_lr_factor(0.5)
        optimizer.step()
        theirs[0].weight.grad = theirs[0].weight.grad.to_dense()
        for peer in peers:
            peer.step()
            peer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_adafactor_matches_that_of_transformers():
    from transformers import Adafactor

    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 6), nn.Conv1d(5, 2, 3)).double()
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer.of(ours, Optim(name="adafactor", **RATES))
    groups = [{"params": [p], "weight_decay": 0.01 * (p.dim() > 1)} for p in theirs.parameters()]
    peer = Adafactor(groups, lr=0.1, scale_parameter=False, relative_step=False)
    for step in range(10):
        x = torch.randn(3, 5, 4).double() * (1 + step)
        for model in (ours, theirs):
            model(x).square().mean().backward()
        optimizer.step()
        peer.step()
        peer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_row_shares_one_accumulator():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    (table(torch.tensor([1])) * torch.tensor([1.0, 7.0])).sum().backward()
    Optimizer.of(table, Optim(**RATES)).step()
    expected = torch.tensor([[0, 0], [-0.5 / 5.001, -3.5 / 5.001], [0, 0]])
    torch.testing.assert_close(table.weight.data, expected)
