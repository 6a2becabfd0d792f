"""The packed passes of a whole network."""

from typing import Any

from torch import Tensor

from surefoot.tasks import huggingface
from surefoot.tasks.seq2seq import hf_models
from surefoot.tasks.seq2seq.packed import modules
from surefoot.tasks.seq2seq.packed.attention import OverBatch
from surefoot.tasks.seq2seq.packed.cache import OverPrefix, OverSource
from surefoot.tasks.seq2seq.packed.layout import Layout
from surefoot.tasks.seq2seq.packed.modules import Context
from surefoot.tasks.seq2seq.passes import Decoder, OwnPasses, Padded

Encoded = tuple[Tensor, Layout]


def supports(config: Any) -> bool:
    if config.model_type == "pegasus":
        return not (config.encoder_layerdrop or config.decoder_layerdrop)
    return config.model_type in ("t5", "mt5")


class PackedPasses(OwnPasses):
    """The passes of a Pegasus, which the Transformer presets are, or of a T5."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        modules.install(network)
        config = network.config
        if huggingface.library("A Transformer").__version__.startswith("4."):
            is_scaled = config.model_type != "pegasus" and config.tie_word_embeddings
        else:
            is_scaled = config.model_type == "t5" and config.scale_decoder_outputs
        self._output_scale = config.d_model**-0.5 if is_scaled else None

    def encode(self, source: Padded) -> Encoded:
        layout = Layout(source.real)
        sparse = self._is_sparse(encoder=True)
        context = Context(layout.position, OverBatch(layout, layout), None, sparse)
        return self.network.get_encoder()(layout.pack(source.ids), packed=context), layout

    def states(self, encoded: Encoded, previous: Tensor, real: Tensor) -> Tensor:
        (memory, source), layout = encoded, Layout(real)
        own, cross = OverBatch(layout, layout, causal=True), OverBatch(layout, source)
        context = Context(layout.position, own, cross, self._is_sparse(encoder=False))
        return self.run_decoder(layout.pack(previous), memory, context)

    def decoder(self, encoded: Encoded, beam: int) -> Decoder:
        return _CachedDecoder(self, encoded, beam)

    def run_decoder(self, ids: Tensor, memory: Tensor, context: Context) -> Tensor:
        states: Tensor = self.network.get_decoder()(ids, memory, packed=context)
        return states * self._output_scale if self._output_scale else states

    def _is_sparse(self, encoder: bool) -> bool:
        """Return whether a lookup adds its rows to a gradient that the table already has.

        AdamW needs one dense gradient. A tied output layer makes it, or else the encoder's lookup.
        """
        network = self.network
        stacks = network.get_encoder(), network.get_decoder()
        is_shared = stacks[0].embed_tokens.weight is stacks[1].embed_tokens.weight
        has_dense = hf_models.is_tied(network) or not encoder
        return network.device.type == "cpu" and is_shared and has_dense


class _CachedDecoder(Decoder):
    def __init__(self, passes: PackedPasses, encoded: Encoded, beam: int) -> None:
        self._passes, (self._memory, source) = passes, encoded
        self._own = OverPrefix(source.examples * beam, source.real.device)
        self._source = OverSource(source)

    def step(self, tokens: Tensor) -> Tensor:
        context = Context(tokens.new_tensor([self._own.keys_in_view]), self._own, self._source)
        self._own.advance()
        return self._passes.run_decoder(tokens, self._memory, context)

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        self._own.select(rows)
        if sentences is not None:
            self._source.select(sentences)
