import json

import pytest
import torch
from torch.nn import functional

import surefoot
from surefoot.tasks.speech import demo_data
from surefoot.tasks.speech.models import from_icefall
from surefoot.tasks.speech.transducer.head import Decoder
from surefoot.tasks.speech.zipformer import icefall
from tests.support.cli import cli, flags
from tests.support.data import events

TOKENS = ["<blk>", "<unk>", *demo_data.WORDS]


def checkpoint():
    """Two small stacks and both heads, with the names and shapes of icefall's recipe."""
    shapes = {"encoder.downsample_output.bias": (2,), "encoder.encoders.1.downsample.bias": (4,)}

    def layers(prefix, weights):
        for name, shape in weights.items():
            shapes.update({f"{prefix}{name}.weight": shape, f"{prefix}{name}.bias": shape[:1]})

    convolutions = {"conv.0": (2, 1, 3, 3), "conv.4": (3, 2, 3, 3), "conv.7": (4, 3, 3, 3)}
    layers("encoder_embed.", convolutions | {"out": (8, 76)})
    pointwise = {"pointwise_conv1": (12, 4, 1, 1), "pointwise_conv2": (4, 12, 1, 1)}
    layers("encoder_embed.convnext.", pointwise | {"depthwise_conv": (4, 1, 7, 7)})
    shapes |= {"encoder_embed.out_norm.log_scale": (), "encoder_embed.out_norm.bias": (8,)}
    for stack, width in ("0", 8), ("1.encoder", 16):
        prefix = f"encoder.encoders.{stack}.layers.0."
        sizes = {"self_attn1": (6, 6), "self_attn2": (6, 6)}
        sizes |= {f"feed_forward{n}": (8 + 4 * n,) * 2 for n in (1, 2, 3)}
        sizes |= {f"conv_module{n}": (2 * width, width) for n in (1, 2)}
        sizes["nonlin_attention"] = 9 * width // 4, 3 * width // 4
        for name, (out, back) in sizes.items():
            layers(f"{prefix}{name}.", {"in_proj": (out, width), "out_proj": (width, back)})
        layers(prefix, {f"conv_module{n}.depthwise_conv": (width, 1, 5) for n in (1, 2)})
        layers(prefix, {"self_attn_weights.in_proj": (2 * (7 + 7 + 4), width)})
        shapes |= {f"{prefix}self_attn_weights.linear_pos.weight": (8, 48)}
        shapes |= {f"{prefix}{n}bypass_scale": (width,) for n in ("", "bypass.", "bypass_mid.")}
        shapes |= {f"{prefix}norm.log_scale": (), f"{prefix}norm.bias": (width,)}
    count, shapes["encoder.encoders.1.out_combiner.bypass_scale"] = len(TOKENS), (16,)
    shapes |= {"decoder.embedding.weight": (count, 12), "decoder.conv.weight": (12, 4, 2)}
    joiner = {"encoder_proj": (10, 16), "decoder_proj": (10, 12), "output_linear": (count, 10)}
    layers("joiner.", joiner)
    heads = {"simple_am_proj": 16, "simple_lm_proj": 12, "ctc_output.1": 16}
    layers("", {name: (count, width) for name, width in heads.items()})
    torch.manual_seed(0)
    return {name: torch.randn(shape) / 4 for name, shape in shapes.items()}


@pytest.fixture
def recipe(tmp_path):
    for folder in "zipformer/exp", "data/lang_word":
        (tmp_path / folder).mkdir(parents=True)
    torch.save({"model": checkpoint()}, tmp_path / "zipformer/exp/epoch-1.pt")
    table = "".join(f"{token} {n}\n" for n, token in enumerate([*TOKENS, "#0"]))
    (tmp_path / "data/lang_word/tokens.txt").write_text(table)
    return tmp_path


def test_sizes_are_read_from_the_weights_and_channels_move_last():
    theirs = checkpoint()
    shape, ours = icefall.translate({f"module.{name}": one for name, one in theirs.items()})
    assert (shape.width, shape.downsampling, shape.heads) == ([8, 16], [1, 4], [2, 2])
    assert (shape.query, shape.value, shape.kernel, shape.joiner) == ([7, 7], [3, 3], [5, 5], 10)
    x = torch.randn(4, 19)  # channels, bins
    expected = functional.linear(x.flatten(), theirs["encoder_embed.out.weight"])
    found = functional.linear(x.T.flatten(), ours["encoder.subsampling.project.weight"])
    assert torch.allclose(found, expected, atol=1e-5)


def test_a_streaming_checkpoint_becomes_a_model_that_streams(recipe):
    theirs = checkpoint()
    for name in [one for one in theirs if "conv_module" in one and "depthwise_conv.w" in one]:
        stem, weight = name.removesuffix("weight"), theirs.pop(name)
        theirs[f"{stem}chunkwise_conv.weight"] = weight
        theirs[f"{stem}chunkwise_conv.bias"] = theirs.pop(f"{stem}bias")
        theirs[f"{stem}causal_conv.weight"] = torch.randn(len(weight), 1, 3)
        theirs[f"{stem}causal_conv.bias"] = torch.randn(len(weight))
        theirs[f"{stem}chunkwise_conv_scale"] = torch.randn(2, len(weight), 5)
    theirs["joiner.output_linear.bias"][0] = -100
    torch.save({"model": theirs}, file := recipe / "zipformer/exp/epoch-2.pt")
    cli("ckpt", "convert", file, "--out", recipe / "model")
    model = surefoot.load(recipe / "model")
    edges = theirs["encoder.encoders.0.layers.0.conv_module2.depthwise_conv.chunkwise_conv_scale"]
    assert model.module.encoder.stacks[0].layers[0].second.convolution.depthwise.edges.equal(edges)
    (stream := model.create_stream()).accept(torch.rand(16_000).numpy())
    assert len(stream.text.split()) == 16  # two chunks, with one token in a frame as in icefall


def test_a_decoder_that_sees_one_token_is_its_embedding():
    theirs = checkpoint()
    del theirs["decoder.conv.weight"]
    shape, ours = icefall.translate(theirs)
    decoder = Decoder(len(TOKENS), shape.decoder, shape.context)
    decoder.load_state_dict({n: ours[f"transducer.decoder.{n}"] for n in decoder.state_dict()})
    expected = theirs["decoder.embedding.weight"][[0, 3, 2]].relu()
    assert torch.equal(decoder(torch.tensor([[3, 2]]), None)[0], expected)


def test_a_run_can_start_from_an_encoder_without_heads(tmp_path):
    theirs = {name: one for name, one in checkpoint().items() if name.startswith("encoder")}
    imported = from_icefall.import_weights(
        theirs, tmp_path, {"vocabulary": {"tokens": TOKENS}}, None
    )
    assert len(imported.weights) == len(theirs) and imported.spec["shape"]["width"] == [8, 16]


@pytest.mark.slow
def test_convert_makes_a_model_folder_with_the_recipes_units(recipe, recordings):
    cli("ckpt", "convert", recipe / "zipformer/exp", "--out", recipe / "model")
    module = surefoot.load(recipe / "model").module
    assert module.units.tokens == TOKENS and len(module.state_dict()) == len(checkpoint())
    assert torch.equal(module.transducer.output.bias, checkpoint()["joiner.output_linear.bias"])
    scored = json.loads(cli("eval", recipe / "model", recordings / "dev.jsonl", "--json").stdout)
    assert scored["examples"] == 25 and {"ctc_loss", "pruned_loss"} <= scored.keys()


def test_convert_says_when_the_units_are_missing_or_others(recipe):
    (table := recipe / "data/lang_word/tokens.txt").write_text("<blk> 0\na 1\n")
    command = "ckpt", "convert", recipe / "zipformer/exp", "--out", recipe / "model"
    assert "has 2." in cli(*command, "--set", f"options.units={table}", status=2).stderr
    assert "bare weights" in cli(*command).stdout


@pytest.mark.slow
@pytest.mark.parametrize("own_units", [True, False])
def test_init_from_takes_every_tensor_that_still_means_the_same(recipe, recordings, own_units):
    units = recipe / "data/lang_word/tokens.txt" if own_units else "words"
    settings = {"train.steps": 2, "options.loss": "both", "options.units": units}
    start = "--init-from", recipe / "zipformer/exp/epoch-1.pt", "--out", recipe / "run"
    cli(
        "train", "--task", "speech", "--train", recordings / "train.jsonl", *start, *flags(settings)
    )
    (said,) = (one for one in events(recipe / "run", "notice") if one["code"] == "init-from")
    assert not said["unused"] and not said["mismatched"]
    assert len(said["missing"]) == (0 if own_units else 9)
