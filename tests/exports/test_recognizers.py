import json
from dataclasses import replace

import jiwer
import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
import torch

import surefoot
from surefoot.exports import runtime, sherpa
from surefoot.exports.sherpa import graphs as sherpa_graphs
from tests.support.cli import cli
from tests.support.data import close_to, read_jsonl
from tests.support.tasks import speech
from tests.support.tasks.speech import SHAPE, zipformer

PREDICT = "import surefoot_runtime\nresult = surefoot_runtime.load(folder).predict(given)"


@pytest.fixture(scope="module")
def inputs(recordings, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sounds"), read_jsonl(recordings / "dev.jsonl")
    sounds = [soundfile.read(row["audio"])[0] for row in rows]
    soundfile.write(folder / "long.wav", np.resize(np.concatenate(sounds), 16_000 * 31), 16_000)
    soundfile.write(folder / "click.wav", sounds[0][:100], 16_000)
    soundfile.write(folder / "stereo.flac", np.stack([sounds[1], sounds[1][::-1]], 1), 22_050)
    segment = {"audio": str(folder / "stereo.flac"), "start": 0.1, "duration": 0.3, "channel": 1}
    return [*rows[:4], *map(str, sorted(folder.iterdir())), segment]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A model with both heads, and its export."""
    model = zipformer(tmp_path_factory.mktemp("both") / "model", loss="both", beam=3)
    result = surefoot.export(model, model.with_name("out"), format="onnx")
    assert "options.head=ctc" in result["notes"][0]
    about = json.loads((model / "surefoot.json").read_text())
    about["arguments"]["head"] = "ctc"
    (model / "surefoot.json").write_text(json.dumps(about))
    return model, model.with_name("out")


@pytest.mark.slow
def test_zipformer_transcribes_the_same_without_torch(both, inputs, consume):
    model, out = both
    expected = surefoot.load(model).predict(inputs)
    assert len({one["text"] for one in expected}) == len(inputs)
    assert consume(PREDICT, out, inputs) == expected
    greedy = surefoot.load(model, beam=1).predict(inputs)
    assert surefoot.load(out, beam=1).predict(inputs) == greedy != expected
    samples, _ = soundfile.read(inputs[0]["audio"])
    assert runtime.load(out).predict(samples) == {"text": expected[0]["text"]}
    with pytest.raises(runtime.BadExample, match="mono floats"):
        runtime.load(out).predict(np.zeros((9000, 2)))
    with pytest.raises(runtime.BadExample, match="Fix its times"):
        runtime.load(out).predict({"audio": inputs[0]["audio"], "start": -1})


@pytest.mark.slow
def test_the_graph_takes_any_batch_and_length(both):
    model, session = (
        surefoot.load(both[0]).module,
        onnxruntime.InferenceSession(both[1] / "model.onnx"),
    )
    for lengths in [*([n] for n in range(9, 45)), [131, 90, 9], [47, 200]]:
        padded = speech.batch(lengths).inputs
        feed = {"features": padded.values.numpy(), "lengths": padded.lengths}
        logits, frames = session.run(None, feed)
        means = padded.values.sum(1, True) / torch.tensor(lengths)[:, None, None]
        encoded = model(padded._replace(values=padded.values - means))
        assert frames.tolist() == encoded.frames.tolist()
        for ours, theirs, count in zip(model.ctc(encoded.x, False), logits, frames, strict=True):
            np.testing.assert_allclose(theirs[:count], ours[:count].detach(), atol=2e-4)


def test_a_transducer_that_sherpa_onnx_would_search_differently_is_refused(tmp_path):
    model = zipformer(tmp_path / "model", replace(SHAPE, monotonic=False), loss="transducer")
    with pytest.raises(surefoot.InputError, match="several tokens in a frame"):
        surefoot.export(model, tmp_path / "out", format="sherpa-onnx")
    with pytest.raises(surefoot.InputError, match=r"takes no options\.beam"):
        surefoot.export(model, tmp_path / "out", format="sherpa-onnx", options={"beam": 4})
    assert list(tmp_path.iterdir()) == [model]


def test_a_transducer_is_refused(tmp_path):
    model = zipformer(tmp_path / "model", loss="transducer")
    with pytest.raises(surefoot.InputError, match="only a transducer"):
        surefoot.export(model, tmp_path / "out", format="onnx")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_wav2vec2_transcribes_and_scores_the_same(inputs, recordings, consume, tmp_path):
    model, out = speech.wav2vec2(tmp_path / "model"), tmp_path / "out"
    surefoot.export(model, out, format="onnx")
    expected = surefoot.load(model).predict(inputs)
    assert len({one["text"] for one in expected}) == len(inputs)
    assert consume(PREDICT, out, inputs) == expected
    ours, theirs = (cli("eval", one, recordings / "dev.jsonl", "--json") for one in (model, out))
    assert json.loads(theirs.stdout) == close_to(json.loads(ours.stdout))


SHERPA = """
import sherpa_onnx, soundfile
files, kind = [f"{folder}/{name}" for name in given["files"]], sherpa_onnx.OfflineRecognizer
recognizer = (kind.from_transducer if len(files) > 2 else kind.from_zipformer_ctc)(*files)
streams = [recognizer.create_stream() for _ in given["audio"]]
for stream, audio in zip(streams, given["audio"]):
    stream.accept_waveform(16000, soundfile.read(audio, dtype="float32")[0])
recognizer.decode_streams(streams)
result = [" ".join(stream.result.text.split()) for stream in streams]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "kind", "dtype"), [("ctc", "words", "int8"), ("transducer", "characters", "fp32")]
)
def test_sherpa_onnx_gives_the_words_of_predict(inputs, consume, tmp_path, loss, kind, dtype):
    model = zipformer(tmp_path / "model", replace(SHAPE, context=2), kind, loss=loss)
    surefoot.export(model, out := tmp_path / "out", format="sherpa-onnx", dtype=dtype)
    graphs = ["model"] if loss == "ctc" else ["encoder", "decoder", "joiner"]
    files, audio = (
        [*(f"{one}.onnx" for one in graphs), "tokens.txt"],
        [r["audio"] for r in inputs[:4]],
    )
    assert sorted(file.name for file in out.glob("*.[ot]*")) == sorted(files)
    expected = [one["text"] for one in surefoot.load(model).predict(audio)]
    found = consume(SHERPA, out, {"files": files, "audio": audio})
    assert len(set(expected)) == len(audio)
    if dtype == "fp32":
        assert found == expected
    else:  # a random model has many near ties
        assert jiwer.wer(expected, found) < 0.2
        graph = onnx.load(out / files[0]).graph
        types = {one.name: one.data_type for one in graph.initializer}
        weights = {types[node.input[1]] for node in graph.node if node.op_type == "MatMulInteger"}
        assert weights == {onnx.TensorProto.UINT8}  # signed ones saturate on some CPUs
    with pytest.raises(surefoot.InputError, match="runs in sherpa-onnx"):
        surefoot.load(out)


SHERPA_ONLINE = """
import numpy, sherpa_onnx, soundfile
files, kind = [f"{folder}/{name}" for name in given["files"]], sherpa_onnx.OnlineRecognizer
recognizer = (kind.from_transducer if len(files) > 2 else kind.from_zipformer2_ctc)(*files)
streams = [recognizer.create_stream() for _ in given["audio"]]
for stream, audio in zip(streams, given["audio"]):
    stream.accept_waveform(16000, soundfile.read(audio, dtype="float32")[0])
    stream.accept_waveform(16000, numpy.zeros(given["silence"], "float32"))
    stream.input_finished()
while ready := list(filter(recognizer.is_ready, streams)):
    recognizer.decode_streams(ready)
result = [" ".join(recognizer.get_result(stream).split()) for stream in streams]
"""


@pytest.mark.slow
def test_a_streaming_transducer_gives_the_words_of_predict_in_sherpa_onnx(
    inputs, consume, tmp_path
):
    shape = replace(SHAPE.streaming(), context=2, monotonic=False)
    model, out = zipformer(tmp_path / "model", shape, loss="transducer"), tmp_path / "out"
    options = {"chunk_ms": 160, "left_context_ms": 480, "max_symbols_per_frame": 1}
    notes = surefoot.export(model, out, format="sherpa-onnx", options=options)["notes"]
    assert "0.5 s of silence" in notes[1]
    files = ["tokens.txt", "encoder.onnx", "decoder.onnx", "joiner.onnx"]
    audio = [row["audio"] for row in inputs[:4]]
    expected = [one["text"] for one in surefoot.load(model, options=options).predict(audio)]
    assert len(set(expected)) == len(audio)
    given = {"files": files, "audio": audio, "silence": 8000}
    assert consume(SHERPA_ONLINE, out, given) == expected
    sherpa._quantize(out / "encoder.onnx")  # a second export would take half a minute
    assert b"MatMulInteger" in (out / "encoder.onnx").read_bytes()
    assert jiwer.cer(expected, consume(SHERPA_ONLINE, out, given)) < 0.3


@pytest.mark.slow
def test_a_graph_that_sherpa_onnx_would_transcribe_wrongly_is_not_written(tmp_path, monkeypatch):
    def without_the_mean(self, features, lengths):
        x, frames = self.model.encoder(features, lengths, None)
        return self.head(x), frames

    monkeypatch.setattr(sherpa_graphs._Offline, "forward", without_the_mean)
    model = zipformer(tmp_path / "model", replace(SHAPE, layers=[1], width=[32]))
    with pytest.raises(surefoot.InputError, match="does not transcribe as this model does"):
        surefoot.export(model, tmp_path / "out", format="sherpa-onnx")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_word_times_run_through_a_long_recording_and_count_from_its_start(inputs, tmp_path, head):
    model = zipformer(tmp_path / "model", kind="words", loss="both")
    loaded = surefoot.load(model, beam=2, options={"timestamps": True, "head": head})
    long = next(one for one in inputs if str(one).endswith("long.wav"))
    whole, part = loaded.predict([long, {"audio": long, "start": 10, "duration": 2}])
    for result, first, last in (whole, 0, 31), (part, 10, 12):
        assert [one["word"] for one in result["words"]] == result["text"].split()
        times = [one[edge] for one in result["words"] for edge in ("start", "end")]
        assert times == sorted(times) and first <= times[0] < first + 1
        assert last - 1 < times[-1] <= last
    shown = cli(
        "predict", model, long, "--format", "srt", "--beam", 2, "--set", f"options.head={head}"
    )
    assert " ".join(shown.stdout.splitlines()[2::4]) == whole["text"]
