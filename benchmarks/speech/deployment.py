"""The models of `an4_training`, put to use: in sherpa-onnx, and as a live stream on one core."""

import json
import shutil
import time
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch

import surefoot
from benchmarks.common.harness import Results, measure, parser
from benchmarks.datasets import an4
from benchmarks.packaging.exports import environment

PIECE = 1600  # samples


def _test_set(data):
    rows = an4.read(data / "test.jsonl")
    return [str(data / row["audio"]) for row in rows], [row["text"] for row in rows]


def in_sherpa(work, data, run, head):
    python, _ = environment(work, "sherpa-onnx", "sherpa-onnx", "soundfile")
    (files, references), options = _test_set(data), {"head": head}
    model = surefoot.load(data / run, options=options)
    ours = [one["text"] for one in model.predict(files)]
    figures = {"utterances": len(files), "wer": 100 * jiwer.wer(references, ours)}
    for dtype in "fp32", "int8":
        shutil.rmtree(out := data / f"{run}-{head}-{dtype}", ignore_errors=True)
        surefoot.export(data / run, out, format="sherpa-onnx", dtype=dtype, options=options)
        kind = "online" if model.module.chunks else "offline"
        command = [python, "-I", Path(__file__).with_name("sherpa_consumer.py"), out, kind, *files]
        theirs = json.loads(measure(command, work / "sherpa.log").stdout)
        same = sum(one == other for one, other in zip(ours, theirs, strict=True))
        figures[dtype] = {"same": same, "wer": 100 * jiwer.wer(references, theirs)}
    return figures


def live(data, run, head):
    """Each utterance is a stream of its own, and then all of them are one."""
    (files, references), model = _test_set(data), surefoot.load(data / run, options={"head": head})
    sounds = [soundfile.read(file, dtype="float32")[0] for file in files]

    def streamed(sound):
        stream = model.create_stream()
        for start in range(0, len(sound), PIECE):
            stream.accept(sound[start : start + PIECE])
        return stream.finish()["text"]

    start = time.perf_counter()
    texts = list(map(streamed, sounds))
    seconds, whole = time.perf_counter() - start, np.concatenate(sounds)
    return {
        "real-time factor": seconds / (len(whole) / 16_000),
        "wer": 100 * jiwer.wer(references, texts),
        "wer as one stream": 100 * jiwer.wer(" ".join(references), streamed(whole)),
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("runs", nargs="+", help="parts of an4_training, each as PART:HEAD")
    args = arguments.parse_args()
    torch.set_num_threads(1)
    results, data = Results(args.work / "deployment.json"), args.work.absolute() / "an4"
    for run, head in (one.split(":") for one in args.runs):
        if surefoot.load(data / run).module.chunks:
            results.get(f"{run}, {head}: live", live, data, run, head)
        results.get(f"{run}, {head}: sherpa-onnx", in_sherpa, args.work, data, run, head)


if __name__ == "__main__":
    main()
