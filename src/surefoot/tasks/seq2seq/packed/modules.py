"""The packed `forward` of each kind of module. A call selects it with the keyword `packed`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefoot.tasks.seq2seq.packed.attention import Attention
from surefoot.tasks.seq2seq.packed.dropout import dropout


class Context(NamedTuple):
    """What the layers of an encoder or decoder know about the batch."""

    positions: Tensor
    """Each token's position in its sentence: [tokens]."""
    own: Attention
    source: Attention | None = None
    """The decoder's attention to the encoder."""
    sparse: bool = False
    """Whether the embedding's gradient is sparse, to be added to the table's dense one."""


def install(network: nn.Module) -> None:
    """Give a Pegasus or T5 network's modules their packed `forward`, beside their own."""
    for module in network.modules():
        if type(module) is nn.Dropout:
            vars(module)["forward"] = partial(_dropout, module)
        elif forward := _FORWARDS.get(type(module).__name__.replace("MT5", "T5")):
            vars(module)["forward"] = partial(_dispatch, forward, module)


def _dispatch(
    forward: Callable[..., Any], module: Any, *args: Any, packed: Any = None, **kwargs: Any
) -> Any:
    if packed is None:
        return type(module).forward(module, *args, **kwargs)
    run = partial(forward, module, packed)
    if forward in (_pegasus_layer, _t5_block) and _is_checkpointed(module):
        return module._gradient_checkpointing_func(run, *args)
    return run(*args)


def _is_checkpointed(layer: Any) -> bool:
    """Older versions of transformers checkpoint in `__call__`, which is not replaced."""
    is_on = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return is_on and type(layer).__call__ is nn.Module.__call__


def _dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    return dropout(x, module.p * module.training)


def _embedding(table: nn.Embedding, context: Context, ids: Tensor) -> Tensor:
    return functional.embedding(ids, table.weight, table.padding_idx, sparse=context.sparse)


def _attend(
    layer: Any,
    projections: tuple[nn.Module, ...],
    size: int,
    attention: Attention,
    x: Tensor,
    memory: Tensor,
    scale: float,
    bias: Tensor | None = None,
) -> Tensor:
    """projections: of the query, the key, the value and the output. `size` is that of a head."""
    to_query, to_key, to_value, to_output = projections
    query = key = value = to_query(x).unflatten(1, (-1, size))
    if attention.needs_keys(layer):
        key, value = (one(memory).unflatten(1, (-1, size)) for one in (to_key, to_value))
    mixed = attention(layer, query, key, value, bias, scale, layer.dropout * layer.training)
    return to_output(mixed.flatten(1))  # type: ignore[no-any-return]


def _pegasus_stack(stack: Any, context: Context, ids: Tensor, *memory: Tensor) -> Any:
    x = stack.embed_tokens(ids, packed=context) * stack.embed_scale
    x = x + stack.embed_positions(context.positions, packed=context._replace(sparse=False))
    x = dropout(x, stack.dropout * stack.training)
    for layer in stack.layers:
        x = layer(x, *memory, packed=context)
    return stack.layer_norm(x)


def _pegasus_layer(layer: Any, context: Context, x: Tensor, memory: Tensor | None = None) -> Tensor:
    rate, normed = layer.dropout * layer.training, layer.self_attn_layer_norm(x)
    x = x + dropout(layer.self_attn(normed, normed, packed=context.own), rate)
    if context.source:
        normed = layer.encoder_attn_layer_norm(x)
        x = x + dropout(layer.encoder_attn(normed, memory, packed=context.source), rate)
    inner = layer.activation_fn(layer.fc1(layer.final_layer_norm(x)))
    inner = dropout(inner, layer.activation_dropout * layer.training)
    return x + dropout(layer.fc2(inner), rate)


def _pegasus_attention(layer: Any, attention: Attention, x: Tensor, memory: Tensor) -> Tensor:
    projections = layer.q_proj, layer.k_proj, layer.v_proj, layer.out_proj
    return _attend(layer, projections, layer.head_dim, attention, x, memory, layer.head_dim**-0.5)


def _t5_stack(stack: Any, context: Context, ids: Tensor, memory: Tensor | None = None) -> Any:
    x, bias = stack.dropout(stack.embed_tokens(ids, packed=context)), None
    for block in stack.block:
        x, bias = block(x, bias, memory, packed=context)
    return stack.dropout(stack.final_layer_norm(x))


def _t5_block(
    block: Any, context: Context, x: Tensor, bias: Tensor | None, memory: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The first block computes the bias of relative positions, and hands it on."""
    x, bias = block.layer[0](x, bias, packed=context.own)
    if context.source:
        x = block.layer[1](x, memory, packed=context.source)
    return block.layer[-1](x), bias


def _t5_self(layer: Any, attention: Attention, x: Tensor, bias: Tensor | None) -> Any:
    normed = layer.layer_norm(x)
    mixed, bias = layer.SelfAttention(normed, normed, bias, packed=attention)
    return x + layer.dropout(mixed), bias


def _t5_cross(layer: Any, attention: Attention, x: Tensor, memory: Tensor) -> Any:
    mixed, _ = layer.EncDecAttention(layer.layer_norm(x), memory, None, packed=attention)
    return x + layer.dropout(mixed)


def _t5_attention(
    layer: Any, attention: Attention, x: Tensor, memory: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if layer.has_relative_attention_bias:
        keys = torch.arange(attention.keys_in_view, device=x.device)
        buckets = layer._relative_position_bucket(
            keys - keys[-attention.queries_in_view :, None],
            not layer.is_decoder,
            layer.relative_attention_num_buckets,
            layer.relative_attention_max_distance,
        )
        bias = layer.relative_attention_bias(buckets).permute(2, 0, 1).contiguous()[None]
    projections, size = (layer.q, layer.k, layer.v, layer.o), layer.key_value_proj_dim
    return _attend(layer, projections, size, attention, x, memory, 1, bias), bias


_FORWARDS: dict[str, Callable[..., Any]] = {
    "Embedding": _embedding,
    "PegasusSinusoidalPositionalEmbedding": _embedding,
    "PegasusEncoder": _pegasus_stack,
    "PegasusDecoder": _pegasus_stack,
    "PegasusEncoderLayer": _pegasus_layer,
    "PegasusDecoderLayer": _pegasus_layer,
    "PegasusAttention": _pegasus_attention,
    "T5Stack": _t5_stack,
    "T5Block": _t5_block,
    "T5LayerSelfAttention": _t5_self,
    "T5LayerCrossAttention": _t5_cross,
    "T5Attention": _t5_attention,
}
