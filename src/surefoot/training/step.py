"""One training step. However the batch is cut up, the gradient is that of its mean loss."""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from surefoot.data.plan import Batch
from surefoot.errors import GaveUp
from surefoot.parallel.gradients import sum_gradients
from surefoot.parallel.group import Group
from surefoot.tasks.base import Task
from surefoot.tensors import to_device
from surefoot.training.optimizer import Optimizer
from surefoot.training.settings import Settings


class NotFinite(GaveUp):
    """All ranks raise it together, between two steps, so the state is whole and can be saved."""


class Outcome(NamedTuple):
    loss: float
    """Summed over the batch."""
    weight: float
    grad_norm: float
    """Of the mean loss, before clipping."""
    agreed: list[float]


@dataclass(frozen=True)
class Learner:
    task: Task
    model: nn.Module
    optimizer: Optimizer
    group: Group
    settings: Settings

    def step(self, number: int, batch: Batch, factor: float, votes: list[float]) -> Outcome:
        """Train on this rank's share of `batch`. `votes` are summed over the ranks on the way."""
        group, loss, weight = self.group, 0.0, 0.0
        limit = self.settings.batch.micro or math.inf
        for piece, rows in enumerate(batch.pieces(group.rank, group.size, limit)):
            self._seed_noise(number, piece)
            inputs = to_device(self.task.collate(self.model, rows), group.device)
            piece_loss, piece_weight = self.task.loss(self.model, inputs)
            piece_loss.backward()
            loss, weight = loss + piece_loss.item(), weight + float(piece_weight)

        dense, sparse = self.optimizer.dense, self.optimizer.sparse
        loss, weight, *agreed = sum_gradients(group, dense, sparse, [loss, weight, *votes])
        gradients = [p.grad for p in dense if p.grad is not None]
        gradients += [p.grad.values() for p in sparse if p.grad is not None]
        norm = math.sqrt(sum(float(g.flatten().dot(g.flatten())) for g in gradients))
        if not math.isfinite(loss + norm):
            raise NotFinite(
                f"Step {number} has loss {loss:g} and gradient norm {norm:g}, and was not applied. "
                "Start over with a lower optim.lr, or look for a row with extreme values."
            )
        scale = 1 / weight if weight else 0.0
        norm *= scale
        if norm > self.settings.optim.clip_norm > 0:
            scale *= self.settings.optim.clip_norm / norm
        for gradient in gradients:
            gradient.mul_(scale)
        self.optimizer.step(factor)
        return Outcome(loss, weight, norm, agreed)

    def _seed_noise(self, number: int, piece: int) -> None:
        """Dropout is a function of the step, so a resume needs no generator state."""
        key = f"{self.settings.seed} {number} {self.group.rank} {piece}"
        seed = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)
