"""Convert the weights of icefall's `zipformer` recipes to Surefoot's names and layout."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from surefoot.errors import InputError
from surefoot.tasks.speech.models.presets import PRESETS, Shape

# Substitutions, applied in order.
_RENAMED = {
    r"^module\.": "",
    r"^encoder_embed\.": "encoder.subsampling.",
    r"subsampling\.conv\.0": "subsampling.convolutions.0",
    r"subsampling\.conv\.4": "subsampling.convolutions.1",
    r"subsampling\.conv\.7": "subsampling.convolutions.2",
    r"subsampling\.out\.": "subsampling.project.",
    r"out_norm": "norm",
    r"encoders\.(\d+)(\.encoder)?": r"stacks.\1",
    r"downsample(_output)?\.bias": "downsample.logits",
    r"(?<=\d)\.bypass_scale": ".vestige",
    r"bypass_scale": "scale",
    r"bypass_mid": "mid_bypass",
    r"out_combiner": "bypass",
    r"self_attn_weights": "weights",
    r"linear_pos": "positions",
    r"nonlin_attention": "nonlinear",
    r"feed_forward1": "feed_forward",
    r"feed_forward2": "first.feed_forward",
    r"feed_forward3": "second.feed_forward",
    r"self_attn1": "first.attention",
    r"self_attn2": "second.attention",
    r"conv_module1": "first.convolution",
    r"conv_module2": "second.convolution",
    r"in_proj|pointwise_conv1": "expand",
    r"out_proj|pointwise_conv2": "project",
    r"depthwise_conv": "depthwise",
    r"chunkwise_conv_scale": "edges",
    r"chunkwise_conv\.": "",
    r"causal_conv": "causal",
    r"^ctc_output\.1": "ctc.output",
    r"^decoder\.": "transducer.decoder.",
    r"^simple_am_proj": "transducer.simple_frames",
    r"^simple_lm_proj": "transducer.simple_tokens",
    r"^joiner\.encoder_proj": "transducer.frames",
    r"^joiner\.decoder_proj": "transducer.tokens",
    r"^joiner\.output_linear": "transducer.output",
}
_POSITION = 4  # for each head. The weights give only the product of the two.


def recognises(weights: Mapping[str, Tensor]) -> bool:
    """Return whether this is the state dict of an icefall Zipformer2."""
    return any(name.endswith("encoder_embed.convnext.pointwise_conv1.weight") for name in weights)


def translate(state_dict: Mapping[str, Tensor]) -> tuple[Shape, dict[str, Tensor]]:
    """Return the model's dimensions, and its converted weights."""
    weights = {_renamed(name): tensor for name, tensor in state_dict.items()}
    for name, tensor in weights.items():
        if re.search(r"convnext\.(expand|project)\.weight", name):
            weights[name] = tensor.flatten(1)
        elif name.endswith(("convolution.depthwise.weight", "causal.weight")):
            weights[name] = tensor[..., None]
    if (table := weights.get("transducer.decoder.embedding.weight")) is not None:
        # With a context of one token icefall has no convolution, so ours is set to the identity.
        identity = torch.eye(4, dtype=table.dtype).repeat(table.shape[1] // 4, 1)[..., None]
        weights.setdefault("transducer.decoder.conv.weight", identity)
    try:
        shape, name = _shape_of(weights), "encoder.subsampling.project.weight"
    except KeyError as error:
        raise InputError(f"This Zipformer has no {error}. Give a complete Zipformer2.") from None
    weights[name] = weights[name].unflatten(1, (shape.channels[-1], -1)).mT.flatten(1)
    return shape, weights


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _shape_of(weights: Mapping[str, Tensor]) -> Shape:
    """Infer the dimensions from converted weights. Return the preset if one matches."""
    layer_ids = {
        m.groups() for n in weights if (m := re.search(r"stacks\.(\d+)\.layers\.(\d+)", n))
    }
    stacks = sorted({stack for stack, _ in layer_ids}, key=int)

    def sizes(name: str, axis: int = 0) -> list[int]:
        return [weights[f"encoder.stacks.{s}.layers.0.{name}.weight"].shape[axis] for s in stacks]

    def by_head(name: str) -> list[int]:
        return [size // count for size, count in zip(sizes(name), heads, strict=True)]

    heads = [size // _POSITION for size in sizes("weights.positions")]
    width, logits = sizes("weights.expand", 1), "encoder.stacks.{}.downsample.logits"
    shape = Shape(
        layers=[sum(stack == one for one, _ in layer_ids) for stack in stacks],
        width=width,
        feed_forward=sizes("first.feed_forward.expand"),
        unmasked=[min(one, 192) for one in width],
        downsampling=[len(weights.get(logits.format(stack), [1])) for stack in stacks],
        heads=heads,
        kernel=sizes("first.convolution.depthwise", 2),
        query=[(size - _POSITION) // 2 for size in by_head("weights.expand")],
        value=by_head("first.attention.expand"),
        position_width=sizes("weights.positions", 1)[0],
        channels=[len(weights[f"encoder.subsampling.convolutions.{n}.bias"]) for n in range(3)],
        causal=any(name.endswith(".edges") for name in weights),
    )
    if "transducer.tokens.weight" in weights:
        joiner, decoder = weights["transducer.tokens.weight"].shape
        context = weights["transducer.decoder.conv.weight"].shape[2]
        shape = replace(shape, joiner=joiner, decoder=decoder, context=context)
    published = (one for one in PRESETS.values() if replace(shape, unmasked=one.unmasked) == one)
    return next(published, shape)
