"""The transducer head: a stateless decoder and a joiner.

As in k2, `am` is a projection of the encoder's output, and `lm` one of the decoder's.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.speech.transducer import loss
from surefoot.tasks.speech.transducer.lattice import Counts
from surefoot.tasks.speech.zipformer.modules import scaled_linear, tanh
from surefoot.tasks.speech.zipformer.regularizers import Balancer
from surefoot.tasks.speech.zipformer.schedules import TrainingSchedule

_LM_ONLY_SCALE = 0.25
_PRIOR = 16  # mid-utterance, its standard deviation is an eighth of the length


class Decoder(nn.Module):
    """A stateless decoder, which sees the last `context` tokens.

    The sequence is padded on the left with one blank, and before that with zeros.
    """

    def __init__(self, vocabulary: int, width: int, context: int) -> None:
        super().__init__()
        self.context, self.embedding = context, nn.Embedding(vocabulary, width)
        self.conv = nn.Conv1d(width, width, context, groups=width // 4, bias=False)
        self.balancers = nn.ModuleList(Balancer((0, 1), (0.5, 1), 0.05) for _ in range(2))

    def forward(self, tokens: Tensor, schedule: TrainingSchedule | None) -> Tensor:
        """Return the state before each token and after the last: [batch, tokens + 1, width]."""
        x = self.balancers[0](self.embedding(functional.pad(tokens, (1, 0))), schedule)
        x = self.conv(functional.pad(x.mT, (self.context - 1, 0))).mT.relu()
        return self.balancers[1](x, schedule)


class Transducer(nn.Module):
    def __init__(self, shape: Shape, vocabulary: int) -> None:
        super().__init__()
        self.monotonic = shape.monotonic
        self.decoder = Decoder(vocabulary, shape.decoder, shape.context)
        self.simple_frames = scaled_linear(max(shape.width), vocabulary, 0.25)
        self.simple_tokens = scaled_linear(shape.decoder, vocabulary, 0.25)
        self.frames = scaled_linear(max(shape.width), shape.joiner, 0.25)
        self.tokens = scaled_linear(shape.decoder, shape.joiner, 0.25)
        self.output = nn.Linear(shape.joiner, vocabulary)

    def forward(
        self,
        x: Tensor,
        frames: Counts,
        targets: Tensor,
        tokens: Counts,
        prune_range: int,
        schedule: TrainingSchedule | None,
        guidance: float = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return each utterance's simple and pruned loss. Each row of `targets` ends in a blank.

        A new model soon learns to emit its tokens in the first and last frames, from the decoder
        alone, and its encoder then learns little. `guidance`, from 0 to 1, prevents that with a
        prior that favours evenly spaced tokens.
        """
        prior = guidance and _PRIOR * guidance * loss.even_pace(frames, tokens, x.device)
        states, fp32 = self.decoder(targets[:, :-1], schedule), _in_fp32(x)
        lattice = targets, frames, tokens
        am, lm = self.simple_frames(x).float(), self.simple_tokens(states).float()
        with fp32:
            simple, *occupancy = loss.simple_loss(
                am, lm, *lattice, _LM_ONLY_SCALE, prior, self.monotonic
            )
            ranges = loss.bounds(
                occupancy[0], occupancy[1], frames, tokens, prune_range, self.monotonic
            )
        del am, lm, occupancy
        rows = ranges + targets.shape[1] * torch.arange(len(x), device=x.device)[:, None, None]
        pruned_lm = functional.embedding(rows, self.tokens(states).flatten(0, 1))
        logits = self.join(self.frames(x)[:, :, None], pruned_lm).float()
        with fp32:
            return simple, loss.pruned_loss(logits, ranges, *lattice, prior, self.monotonic)

    def lattice(self, x: Tensor, tokens: tuple[int, ...]) -> Tensor:
        """Return the log-probabilities of a blank and the next token: [2, tokens + 1, frames]."""
        am, given = self.frames(x), torch.tensor([tokens], device=x.device)
        rows = zip(self.tokens(self.decoder(given, None)[0]), (*tokens, 0), strict=True)
        logs = [self.join(am, lm).float().log_softmax(1)[:, [0, token]] for lm, token in rows]
        return torch.stack(logs).permute(2, 0, 1)

    def join(self, am: Tensor, lm: Tensor) -> Tensor:
        """Return the joiner's logits."""
        logits: Tensor = self.output(tanh(am + lm))
        return logits


def _in_fp32(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)
