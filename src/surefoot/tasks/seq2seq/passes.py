"""How a network is run: through its own `forward`, or by passes that Surefoot has for it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from surefoot.tasks.seq2seq import chunked_loss


class Padded(NamedTuple):
    """A padded batch of token ids, and the number of its rows that were truncated."""

    ids: Tensor
    """[examples, longest]"""
    real: Tensor
    """[examples, longest], false at padding."""
    truncated: int = 0


class Decoder(ABC):
    """The state of a search. Each sentence has `beam` adjacent rows."""

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """Take each row's last token. Return the input of the output layer: [rows, width]."""

    @abstractmethod
    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        """Continue from these rows. `sentences` are those that are left, if any has finished."""


class Passes:
    """The passes of any transformers encoder-decoder.

    `previous` is the decoder's input, [examples, longest], and `real` is false at its padding.
    """

    def __init__(self, network: Any) -> None:
        self.network = network

    def encode(self, source: Padded) -> Any:
        encoder = self.network.get_encoder()
        return encoder(input_ids=source.ids, attention_mask=source.real), source.real

    def logits(self, encoded: Any, previous: Tensor, real: Tensor) -> Tensor:
        """Return the logits of the tokens that are not padding: [tokens, vocabulary]."""
        # The head is the largest layer, so padding is dropped on the way into it.
        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args: args[0][real][None]):
            logits: Tensor = self.network(
                encoder_outputs=encoded[0],
                attention_mask=encoded[1],
                decoder_input_ids=previous,
                use_cache=False,
            ).logits
        return logits.squeeze(0)

    def loss(self, encoded: Any, previous: Tensor, target: Padded, smoothing: float) -> Tensor:
        """Return the cross-entropy, summed over the target tokens."""
        logits, labels = self.logits(encoded, previous, target.real), target.ids[target.real]
        return functional.cross_entropy(
            logits.float(), labels, reduction="sum", label_smoothing=smoothing
        )


class OwnPasses(Passes, ABC):
    """Passes that keep the output layer apart, so that they can chunk the loss and search."""

    @abstractmethod
    def states(self, encoded: Any, previous: Tensor, real: Tensor) -> Tensor:
        """Return the input of the output layer: [tokens, width]."""

    @abstractmethod
    def decoder(self, encoded: Any, beam: int) -> Decoder: ...

    def output_layer(self, states: Tensor) -> Tensor:
        logits: Tensor = self.network.get_output_embeddings()(states)
        return logits if (bias := self._extra_bias()) is None else logits + bias

    def logits(self, encoded: Any, previous: Tensor, real: Tensor) -> Tensor:
        return self.output_layer(self.states(encoded, previous, real))

    def loss(self, encoded: Any, previous: Tensor, target: Padded, smoothing: float) -> Tensor:
        head = self.network.get_output_embeddings()
        if not chunked_loss.can_bypass(head):
            return super().loss(encoded, previous, target, smoothing)
        states, labels = self.states(encoded, previous, target.real), target.ids[target.real]
        bias = self._extra_bias() if head.bias is None else head.bias
        return chunked_loss.linear_cross_entropy(states, head.weight, bias, labels, smoothing)

    def _extra_bias(self) -> Tensor | None:
        """Return Pegasus's output bias. It is not trained, and nearly always zero."""
        bias = getattr(self.network, "final_logits_bias", None)
        return None if bias is None or (bias.is_cpu and not bias.any()) else bias[0]
