"""The recurrent preset, OpenNMT-tf's NMTSmall: LSTMs with Luong attention and input feeding."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.seq2seq.packed.dropout import dropout
from surefoot.tasks.seq2seq.passes import Decoder, OwnPasses, Padded
from surefoot.tasks.seq2seq.presets import LSTM_TYPE

_EMBEDDING_DEVIATION = 0.3


class State(NamedTuple):
    hidden: list[Tensor]
    """For each layer: [rows, width]."""
    cell: list[Tensor]
    attended: Tensor
    """The decoder's last output, which is fed to its next step."""

    def take(self, rows: Tensor | slice) -> "State":
        hidden, cell = ([one[rows] for one in part] for part in (self.hidden, self.cell))
        return State(hidden, cell, self.attended[rows])


class Memory(NamedTuple):
    """The encoder's outputs and their projections, [sentences, longest, width], and their mask."""

    values: Tensor
    keys: Tensor
    real: Tensor


class LstmConfig(transformers.PretrainedConfig):  # type: ignore[no-untyped-call]
    model_type = LSTM_TYPE

    def __init__(
        self,
        vocab_size: int = 8000,
        d_model: int = 512,
        layers: int = 2,
        dropout: float = 0.3,
        **others: Any,
    ) -> None:
        self.vocab_size, self.d_model = vocab_size, d_model
        self.layers, self.dropout = layers, dropout
        others |= {"is_encoder_decoder": True, "tie_word_embeddings": False}
        super().__init__(**others)
        for name in others.keys() & {"pad_token_id", "eos_token_id", "decoder_start_token_id"}:
            setattr(self, name, others[name])


class _Side(nn.Module):
    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.dropout = nn.Dropout(config.dropout)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens


class _Encoder(_Side):
    def __init__(self, config: LstmConfig) -> None:
        super().__init__(config)
        width = config.d_model
        self.layers = nn.ModuleList(_Layer(width) for _ in range(config.layers))
        self.to_keys = nn.Linear(width, width, bias=False)

    def forward(self, ids: Tensor, real: Tensor) -> tuple[Memory, State]:
        x, hidden, cell = self.dropout(self.embed_tokens(ids)), [], []
        for layer in self.layers:
            x, last_hidden, last_cell = layer(x, real)
            x = self.dropout(x)
            hidden.append(last_hidden)
            cell.append(last_cell)
        return Memory(x, self.to_keys(x), real), State(hidden, cell, torch.zeros_like(hidden[0]))


class _Layer(nn.Module):
    """One LSTM layer over a padded batch. It also returns the state after each last real token."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input = nn.Parameter(torch.empty(4 * width, width))
        self.recurrent = nn.Parameter(torch.empty(4 * width, width))
        self.bias = nn.Parameter(torch.empty(4 * width))

    def forward(self, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = cell = x.new_zeros(len(x), x.shape[2], dtype=torch.float32)
        outputs, recurrent = [], _StepwiseLinear(self.recurrent)
        given = recurrent.before(functional.linear(x, self.input, self.bias).transpose(0, 1))
        for gates, is_real in zip(given, real.T[..., None], strict=True):
            new_hidden, new_cell = _cell(recurrent.add_to(gates, hidden), cell)
            hidden, cell = new_hidden.where(is_real, hidden), new_cell.where(is_real, cell)
            outputs.append(hidden)
        return torch.stack(outputs, 1), hidden, cell


class _Decoder(_Side):
    def __init__(self, config: LstmConfig) -> None:
        super().__init__(config)
        self.recurrence = _Recurrence(config)

    def forward(self, ids: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """ids: [rows, steps]. Return the outputs, [rows, steps, width], and the last state."""
        x, rate = self.dropout(self.embed_tokens(ids)), self.dropout.p * self.dropout.training
        return self.recurrence(x, memory, state, rate)  # type: ignore[no-any-return]


class _Recurrence(nn.Module):
    """The decoder's layers and attention. It has no submodules, so FSDP gathers it once a pass."""

    bias_0: nn.Parameter

    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        width, layers = config.d_model, config.layers
        self.input = nn.Parameter(torch.empty(4 * width, width))
        for layer in range(layers):  # from the layer below, or the last output, and its own state
            weight = nn.Parameter(torch.empty(4 * width, 2 * width))
            self.register_parameter(f"recurrent_{layer}", weight)
            self.register_parameter(f"bias_{layer}", nn.Parameter(torch.empty(4 * width)))
        self.attention = nn.Parameter(torch.empty(width, 2 * width))

    def forward(self, x: Tensor, memory: Memory, state: State, rate: float) -> tuple[Tensor, State]:
        hidden, cell, attended, outputs = [*state.hidden], [*state.cell], state.attended, []
        layers = [_StepwiseLinear(getattr(self, f"recurrent_{n}")) for n in range(len(cell))]
        first = functional.linear(x, self.input, self.bias_0).transpose(0, 1)
        biases = (getattr(self, f"bias_{n}").expand_as(first) for n in range(1, len(cell)))
        given = [layer.before(one) for layer, one in zip(layers, [first, *biases], strict=True)]
        for step in zip(*given, strict=True):
            below = attended
            for n, (layer, gates) in enumerate(zip(layers, step, strict=True)):
                gates = layer.add_to(gates, torch.cat([below, hidden[n]], 1))
                hidden[n], cell[n] = _cell(gates, cell[n])
                below = dropout(hidden[n], rate)
            scores = below.unflatten(0, (len(memory.real), -1)) @ memory.keys.mT
            weights = scores.where(memory.real[:, None], -torch.inf).softmax(2)
            both = torch.cat([below, (weights @ memory.values).flatten(0, 1)], 1)
            outputs.append(attended := dropout(functional.linear(both, self.attention), rate))
        return torch.stack(outputs, 1), State(hidden, cell, attended)


def _cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the new hidden and cell states. The gates are in torch's order."""
    enter, forget, candidate, leave = gates.float().chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


class _StepwiseLinear:
    """A weight that is applied at every step, with its gradient from one product over all steps.

    Autograd would make a whole gradient at each step, and add them up.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._inputs = weight, list[Tensor]()

    def before(self, terms: Tensor) -> tuple[Tensor, ...]:
        """Take what the products will be added to, [steps, rows, outputs], and split it by step."""
        return _WeightGradient.apply(terms, self._weight, self._inputs).unbind()  # type: ignore[no-any-return]

    def add_to(self, term: Tensor, x: Tensor) -> Tensor:
        self._inputs.append(x.detach())
        return torch.addmm(term, x, self._weight.detach().T)


class _WeightGradient(torch.autograd.Function):
    """The identity. A term's gradient is also that of the product which was added to it."""

    @staticmethod
    def forward(context: Any, terms: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        context.inputs = inputs
        return terms.view_as(terms)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if not context.needs_input_grad[1]:
            return gradient, None, None
        return gradient, gradient.flatten(0, 1).T.float() @ torch.cat(context.inputs).float(), None


class LstmForConditionalGeneration(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[no-untyped-call]
    """It is a transformers model so that it is saved, loaded and resized like the others."""

    config_class = LstmConfig

    def __init__(self, config: LstmConfig) -> None:
        super().__init__(config)
        self.encoder, self.decoder = _Encoder(config), _Decoder(config)
        self.lm_head = nn.Linear(config.d_model, config.vocab_size)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head  # type: ignore[no-any-return]

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return self.encoder

    def get_decoder(self) -> nn.Module:
        return self.decoder

    def _init_weights(self, module: nn.Module) -> None:
        """Leave it to `initialize`, since transformers also calls this on loaded weights."""

    @torch.no_grad()
    def initialize(self) -> None:
        for name, parameter in self.named_parameters():
            if "embed" in name:
                parameter.normal_(std=_EMBEDDING_DEVIATION)
            elif parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
            else:
                parameter.zero_()
                if "lm_head" not in name:
                    parameter.chunk(4)[1].fill_(1)  # the forget gate starts open


class LstmPasses(OwnPasses):
    def encode(self, source: Padded) -> Any:
        return self.network.encoder(source.ids, source.real)

    def states(self, encoded: Any, previous: Tensor, real: Tensor) -> Tensor:
        return self.network.decoder(previous, *encoded)[0][real]  # type: ignore[no-any-return]

    def decoder(self, encoded: Any, beam: int) -> Decoder:
        return _LstmDecoder(self.network.decoder, *encoded, beam)  # type: ignore[call-arg]


class _LstmDecoder(Decoder):
    def __init__(self, module: nn.Module, memory: Memory, state: State, beam: int) -> None:
        rows = torch.arange(len(memory.real), device=memory.real.device).repeat_interleave(beam)
        self._module, self._memory, self._state = module, memory, state.take(rows)

    def step(self, tokens: Tensor) -> Tensor:
        _, self._state = self._module(tokens[:, None], self._memory, self._state)
        return self._state.attended  # type: ignore[no-any-return]

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        self._state = self._state.take(rows)
        if sentences is not None:
            self._memory = Memory(*(one[sentences] for one in self._memory))


transformers.AutoConfig.register(LSTM_TYPE, LstmConfig)
transformers.AutoModelForSeq2SeqLM.register(LstmConfig, LstmForConditionalGeneration)
