import gc
from dataclasses import asdict, replace

import numpy as np
import pytest
import soundfile
import torch
from torch.nn import functional

import surefoot
from surefoot.tasks.speech.collate import pad
from surefoot.tasks.speech.features import chunk_inputs, fbank
from surefoot.tasks.speech.models.presets import PRESETS
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.task import Speech
from surefoot.tasks.speech.zipformer.context import Cache, Chunks, Context
from surefoot.tasks.speech.zipformer.depthwise import ChunkCausal
from tests.support.data import read_jsonl
from tests.support.tasks import speech

SHAPE = replace(speech.SHAPE.streaming(), context=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return speech.zipformer(
        tmp_path_factory.mktemp("stream") / "model", SHAPE, "words", loss="both"
    )


@pytest.fixture(scope="module")
def encoder(folder):
    module = surefoot.load(folder).module.encoder.requires_grad_(False)
    for name, weight in module.named_parameters():
        if name.endswith("edges"):
            weight.normal_()
    return module


@pytest.fixture(scope="module")
def sound(recordings):
    rows = read_jsonl(recordings / "dev.jsonl")[:3]
    return np.concatenate([soundfile.read(row["audio"], dtype="float32")[0] for row in rows])


def test_the_medium_streaming_transducer_has_the_published_size():
    with torch.device("meta"):
        _, model = speech.model("medium-streaming", 500, loss="transducer")
    assert sum(p.numel() for p in model.parameters()) == 66_110_931


@pytest.mark.parametrize("size", [2, 5, 9, None])
def test_the_convolution_is_a_causal_one_plus_a_scaled_one_in_each_chunk(size):
    torch.manual_seed(0)
    layer, x, lengths = ChunkCausal(3, 5), torch.randn(2, 19, 1, 3), np.array([19, 7])
    layer.edges.data.normal_()
    x[1, 7:] = 0
    found = layer(x, Context.of(lengths, x, size and Chunks(size, None)))
    for row, length in enumerate(lengths):
        one, step = x[row, :length, 0].T, size or length
        causal = functional.pad(one, (2, 0)), layer.causal.weight[..., 0], layer.causal.bias
        scale = 1 + functional.pad(layer.edges[0], (0, step - 5))
        scale = scale + functional.pad(layer.edges[1], (step - 5, 0))
        within = [
            functional.conv1d(chunk, layer.weight[..., 0], layer.bias, padding=2, groups=3) * scale
            for chunk in functional.pad(one, (0, -length % step)).split(int(step), 1)
        ]
        expected = functional.conv1d(*causal, groups=3) + torch.cat(within, 1)[:, :length]
        torch.testing.assert_close(found[row, :length, 0].T, expected)


@pytest.mark.parametrize("chunks", [Chunks(4, 8), Chunks(16, 16), Chunks(16, 128)])
def test_piece_by_piece_the_encoder_gives_its_masked_output(encoder, chunks):
    torch.manual_seed(0)
    x = torch.randn(2, chunk_inputs.needed(7, chunks.size), 80) * 3
    masked, _ = encoder(x, np.full(2, x.shape[1]), None, chunks)
    cache, pieces, start = Cache(torch.zeros(2, dtype=torch.int64)), [], 0
    for count in 1, 1, 3, 2:
        piece = x[:, start : start + chunk_inputs.needed(count, chunks.size)]
        pieces.append(encoder(piece, np.full(2, piece.shape[1]), None, chunks, cache)[0])
        start += 2 * count * chunks.size
    torch.testing.assert_close(torch.cat(pieces, 1), masked[:, :-2], atol=1e-4, rtol=0)
    assert (masked - encoder(x, np.full(2, x.shape[1]), None)[0]).abs().max() > 0.1


@pytest.mark.parametrize("chunks", [Chunks(8, 8), Chunks(16, None), None])
def test_padding_reaches_no_real_frame(encoder, chunks):
    whole = speech.batch((190, 90, 21))
    together, frames = encoder(*whole.inputs, None, chunks)
    assert together.isfinite().all()
    for row, count in enumerate(frames):
        alone, _ = encoder(*speech.alone(whole, row).inputs, None, chunks)
        torch.testing.assert_close(together[row, :count], alone[0], atol=1e-4, rtol=0)


def test_the_online_filterbank_gives_the_offline_frames(sound):
    online, cuts = fbank.OnlineFilterbank(), [0, 1, 100, 130, 279, 281, 5000, 5001]
    found = np.concatenate([online.accept(piece) for piece in np.split(sound, cuts)])
    np.testing.assert_allclose(found, fbank.filterbank(sound)[: len(found)], atol=1e-4)
    assert len(found) == len(fbank.filterbank(sound[: -online.DELAY]))


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_a_stream_gives_the_result_of_predict_and_of_eval(folder, sound, tmp_path, head, beam):
    model = surefoot.load(folder, beam=beam, options={"head": head, "timestamps": True})
    soundfile.write(file := tmp_path / "a.wav", sound, 16_000)
    expected, stream, so_far = model.predict(str(file)), model.create_stream(), []
    cuts = np.sort(np.random.default_rng(0).integers(len(sound), size=12))
    for piece in np.split(soundfile.read(file, dtype="int16")[0], cuts):
        stream.accept(piece)
        so_far.append(stream.text)
    result = stream.finish()
    assert result["text"] == expected["text"] and len(set(so_far)) > 3
    assert [one["start"] for one in result["words"]] == [one["start"] for one in expected["words"]]
    assert result["words"][-1]["end"] <= len(sound) / 16_000
    with torch.no_grad():
        encoded = model.module(pad([chunk_inputs.whole_chunks(sound, 16)]))
        (tokens,) = model.module.search(encoded, Decoding(head, beam))
    assert model.module.units.decode(tokens) == result["text"]


def test_a_stream_resamples_as_predict_does(folder, sound, tmp_path):
    soundfile.write(file := tmp_path / "a.wav", sound, 22_050)
    stream = (model := surefoot.load(folder)).create_stream(22_050)
    for piece in np.array_split(sound, 5):
        stream.accept(piece)
    assert stream.finish() == {"text": model.predict(str(file))["text"]}


@pytest.mark.slow
def test_a_long_stream_holds_no_more_than_a_segment(folder, sound):
    model = surefoot.load(folder, options={"head": "ctc", "timestamps": True})
    whole, stream, held = np.resize(sound, 16_000 * 125), model.create_stream(), []
    for piece in np.split(whole, 5):
        stream.accept(piece)
        tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor)
        held.append(sum(one.untyped_storage().nbytes() for one in tensors))
    assert max(held[2:]) <= 1.1 * max(held[:2])
    result = stream.finish()
    with torch.no_grad():
        encoded = model.module(pad([chunk_inputs.whole_chunks(whole[: 16_000 * 40], 16)]))
        (tokens,) = model.module.search(encoded, Decoding())
    assert result["text"].startswith(model.module.units.decode(tokens[:-30]))
    times = [one["start"] for one in result["words"]]
    assert times == sorted(times) and len(times) == len(result["text"].split()) and times[-1] > 123


def test_wrong_uses_are_named(folder, sound, tmp_path):
    stream = surefoot.load(folder).create_stream()
    for bad in np.zeros((9, 2)), b"\0\0", np.zeros(9, np.int32), sound * 32768, sound * np.nan:
        with pytest.raises(surefoot.BadExample):
            stream.accept(bad)
    assert stream.finish() == {"text": ""}
    with pytest.raises(surefoot.InputError, match="finished"):
        stream.accept(sound)
    with pytest.raises(surefoot.InputError, match="multiple of 80"):
        surefoot.load(folder, options={"chunk_ms": 100})
    with pytest.raises(surefoot.InputError, match="use --format sherpa-onnx"):
        surefoot.export(folder, tmp_path / "out", format="onnx")
    offline = speech.zipformer(tmp_path / "offline")
    with pytest.raises(surefoot.InputError, match="tiny-streaming"):
        surefoot.load(offline).create_stream()
    with pytest.raises(surefoot.InputError, match="for a streaming model"):
        surefoot.load(offline, options={"chunk_ms": 320})


def test_a_streaming_preset_makes_an_earlier_offline_model_stream():
    earlier, wanted = ({"shape": asdict(one)} for one in (speech.SHAPE, PRESETS["tiny-streaming"]))
    shape = Speech("tiny-streaming").extend(earlier, wanted)["shape"]
    assert shape["causal"] and not shape["centred"] and shape["width"] == speech.SHAPE.width
