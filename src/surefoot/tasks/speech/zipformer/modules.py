"""The small modules that the encoder is made of. Activations are [batch, frames, channels]."""

import torch
from torch import Tensor, nn

from surefoot.tasks.speech.zipformer import swoosh
from surefoot.tasks.speech.zipformer.context import Context, Lengths
from surefoot.tasks.speech.zipformer.depthwise import ChunkCausal, Depthwise
from surefoot.tasks.speech.zipformer.regularizers import Balancer, Whiten, limit_param_value
from surefoot.tasks.speech.zipformer.schedules import Schedule, TrainingSchedule, keep_mask
from surefoot.utils.linear import Linear


def scaled_linear(inputs: int, outputs: int, scale: float, bias: bool = True) -> Linear:
    """Return a linear layer whose initial weights are multiplied by `scale`.

    ScaledAdam then learns their scale.
    """
    linear = Linear(inputs, outputs, bias)
    linear.weight.data *= scale
    if bias:
        nn.init.uniform_(linear.bias, -0.1 * scale, 0.1 * scale)
    return linear


def whitening_schedule(limit: float, ratio: float = 2) -> Schedule:
    """Return a whitening limit that rises by `ratio` over training."""
    return {0: limit, 20_000: ratio * limit}


def tanh(x: Tensor) -> Tensor:
    """Compute tanh. On a CPU it goes through sigmoid, which is four times as fast in torch."""
    return (2 * x).sigmoid_().mul(2).sub_(1) if x.is_cpu and x.itemsize > 2 else x.tanh()


class BiasNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.randn(width) * 1e-4)

    def forward(self, x: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        size = torch.linalg.vector_norm(x - self.bias, dim=-1, keepdim=True)
        scale = limit_param_value(self.log_scale, -1.5, 1.5, schedule).exp() * x.shape[-1] ** 0.5
        return x * (scale / size)


class Bypass(nn.Module):
    """A learned per-channel blend of a block's input and output."""

    def __init__(self, width: int, skip_rate: Schedule = 0) -> None:
        super().__init__()
        self.scale, self._skip_rate = nn.Parameter(torch.full((width,), 0.5)), skip_rate

    def forward(self, before: Tensor, after: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        scale = limit_param_value(self.scale, {0: 0.9, 20_000: 0.2}, 1, schedule)
        if (keep := keep_mask(before, self._skip_rate, schedule)) is not None:
            scale = scale * keep
        return torch.addcmul(before, after - before, scale)


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand, self.project = Linear(width, hidden), scaled_linear(hidden, width, 0.1)
        self.balancer, self.whiten = Balancer((0.3, 1), (0.75, 5)), Whiten(whitening_schedule(7.5))

    def forward(self, x: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        x = self.balancer(self.expand(x), schedule)
        x = swoosh.SWOOSH_L(x, schedule.dropout_mask(x) if schedule else None)
        return self.whiten(self.project(x), schedule)


class Convolution(nn.Module):
    def __init__(self, width: int, kernel: int, causal: bool) -> None:
        super().__init__()
        self.expand, self.project = Linear(width, 2 * width), scaled_linear(width, width, 0.05)
        self.depthwise = (ChunkCausal if causal else Depthwise)(width, kernel)
        self.whiten = Whiten(whitening_schedule(7.5))
        self.gate_balancer = Balancer(({0: 0.05, 8000: 0.025}, 1), (1.5, {0: 5, 8000: 10}))
        self.balancer = Balancer(({0: 0.1, 8000: 0.05}, 1), ({0: 0.2, 20_000: 0.5}, 10))

    def forward(self, x: Tensor, context: Context, schedule: TrainingSchedule | None) -> Tensor:
        x, gate = self.expand(x).chunk(2, -1)
        x = x * self.gate_balancer(gate, schedule).sigmoid()
        x = (x if context.real is None else x * context.real)[:, :, None]
        is_causal = isinstance(self.depthwise, ChunkCausal)
        x = self.depthwise(x, context) if is_causal else self.depthwise(x)
        return self.project(
            swoosh.SWOOSH_R(self.whiten(self.balancer(x.squeeze(2), schedule), schedule))
        )


class Downsample(nn.Module):
    """A learned weighted mean of every `factor` frames, padded with the utterance's last frame."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor, self.logits = factor, nn.Parameter(torch.zeros(factor))

    def forward(self, x: Tensor, lengths: Lengths) -> tuple[Tensor, Lengths]:
        batch, frames, width = x.shape
        count, ends = (frames + self.factor - 1) // self.factor, torch.as_tensor(lengths) - 1
        indices = torch.arange(count * self.factor).minimum(ends[:, None])
        rows = (indices + frames * torch.arange(batch)[:, None]).to(x.device)
        runs = nn.functional.embedding(rows, x.flatten(0, 1)).view(batch, count, self.factor, width)
        means = (runs * self.logits.softmax(0)[:, None]).sum(2)
        return means, (lengths + self.factor - 1) // self.factor
