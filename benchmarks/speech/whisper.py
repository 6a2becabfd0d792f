"""whisper-tiny on AN4: its text beside that of transformers, and its WER after fine-tuning."""

import json
from pathlib import Path

import jiwer
import soundfile
import torch
import transformers

from benchmarks.common.harness import SUREFOOT, Results, empty_folder, measure, parser
from benchmarks.datasets import an4
from benchmarks.speech.an4_training import train

MODEL, STEPS = "openai/whisper-tiny", 40
ENGLISH = "--set", "options.language=en"


def by_transformers(model, data, rows, **options):
    network = transformers.WhisperForConditionalGeneration.from_pretrained(model)
    processor = transformers.WhisperProcessor.from_pretrained(model)
    for row in rows:
        given = processor(soundfile.read(data / row["audio"])[0], sampling_rate=16_000)
        ids = network.generate(torch.as_tensor(given.input_features), **options)
        yield processor.batch_decode(ids, skip_special_tokens=True)[0].strip()


def untuned(data):
    command = [*SUREFOOT, "predict", MODEL, data / "test.jsonl", "--task", "speech", *ENGLISH]
    printed = measure(command, data / "whisper.log").stdout
    ours, rows = (
        [json.loads(one)["text"] for one in printed.splitlines()],
        an4.read(data / "test.jsonl"),
    )
    theirs = list(by_transformers(MODEL, data, rows, language="en"))
    references = [row["text"] for row in rows]
    normalize = transformers.AutoTokenizer.from_pretrained(MODEL).normalize
    wer = jiwer.wer(*(list(map(normalize, side)) for side in (references, ours)))
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    return {"wer": 100 * wer, "same": same, "utterances": len(rows)}


def fine_tuned(data):
    run, settings = empty_folder(data / "whisper"), {"model.name": MODEL, "train.steps": STEPS}
    done = train(data, run, settings | {"train.eval_every": STEPS}, *ENGLISH)
    command = [*SUREFOOT, "eval", run, data / "test.jsonl", "--json"]
    scores = json.loads(measure(command, data / "whisper.log").stdout)
    kept = {key: done[key] for key in ("seconds", "examples", "incidents")}
    return kept | {key: scores[key] for key in ("wer", "raw_wer", "normalizer")}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, help="folder with speech/an4.tar.xz")
    args = arguments.parse_args()
    results, data = (
        Results(args.work / "whisper.json"),
        an4.prepare(args.data, args.work.absolute()),
    )
    results.get("fine-tuned", fine_tuned, data)
    results.get("untuned", untuned, data)


if __name__ == "__main__":
    main()
