"""Check whether a transcript can be aligned with the frames that a model makes of its audio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

HOP = 160
"""Samples from one filterbank frame to the next."""
_PROMPT_AND_END = 5  # tokens


@dataclass(frozen=True)
class Alignment:
    """The properties of a model that decide how many tokens fit in an utterance."""

    ctc: bool
    prune_range: int | None
    """None without a transducer."""
    convolutions: Sequence[Sequence[int]] | None = None
    """The kernel and stride of each layer, for a model that takes samples. None for Zipformer2."""
    monotonic: bool = False

    CODE, PROBLEM = "unalignable", "cannot be aligned"
    ADVICE = "Check that this transcript belongs to this audio."

    def for_vocabulary(self, vocabulary: dict[str, Any]) -> "Alignment":
        """Return the alignment of a model, whose vocabulary says how it subsamples."""
        if about := vocabulary.get("whisper"):
            limits = about["frames"] * 2 * HOP, about["positions"]
            return WhisperLimits(False, None, [[2 * HOP, 2 * HOP]], False, *limits)
        return replace(self, convolutions=vocabulary.get("convolutions"))

    @property
    def stride(self) -> int:
        """The samples from one encoder frame to the next."""
        if self.convolutions is None:
            return 4 * HOP
        return math.prod(stride for _, stride in self.convolutions)

    def frames(self, samples: int) -> int:
        """Return the number of encoder frames, after subsampling, for this many samples."""
        if self.convolutions is None:
            return max(0, (((samples + HOP // 2) // HOP - 7) // 2 + 1) // 2)
        for kernel, stride in self.convolutions:
            samples = max(0, (samples - kernel) // stride + 1)
        return samples

    def why_unalignable(self, samples: int, tokens: Sequence[int]) -> str | None:
        """Return why the tokens cannot be aligned with the audio, or None if they can."""
        frames, count = self.frames(samples), len(tokens)
        summary = (
            f"{_count(frames, 'frame')} after subsampling cannot hold {_count(count, 'token')}"
        )
        repeats = sum(a == b for a, b in pairwise(tokens))  # CTC needs a blank inside each
        if self.ctc and frames < (needs := max(1, count + repeats)):
            return f"{summary} with {_count(repeats, 'repeat')} (needs {needs})"
        if self.prune_range and self.monotonic and frames < (needs := max(1, count)):
            return f"{summary} at one a frame (needs {needs})"
        if self.prune_range and frames < (needs := max(1, -(-count // (self.prune_range - 1)))):
            return f"{summary} at a prune range of {self.prune_range} (needs {needs})"
        return None


@dataclass(frozen=True)
class WhisperLimits(Alignment):
    """Whisper aligns nothing, but it has a longest input and a longest output."""

    samples: int = 0
    positions: int = 0

    CODE, PROBLEM = "over-limit", "are over Whisper's limits"
    ADVICE = "Split the recording and its transcript into shorter utterances."

    def why_unalignable(self, samples: int, tokens: Sequence[int]) -> str | None:
        if samples > self.samples:
            seconds, most = (one / (100 * HOP) for one in (samples, self.samples))
            return f"It lasts {math.ceil(100 * seconds) / 100:.2f} s, and Whisper takes {most:g} s"
        if (count := len(tokens) + _PROMPT_AND_END) > self.positions:
            return f"It has {count:,} tokens with the prompt, and Whisper takes {self.positions}"
        return None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
