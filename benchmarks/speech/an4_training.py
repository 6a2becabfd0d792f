"""The speech task on AN4: error rates, speed, and utterances that cannot be aligned."""

import itertools
import json
import random
import shlex
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.common.harness import (
    SUREFOOT,
    Results,
    empty_folder,
    flags,
    measure,
    parser,
    train_command,
)
from benchmarks.datasets import an4
from surefoot.tasks.speech.audio import decode
from surefoot.tasks.speech.audio.clip import Clip
from surefoot.tasks.speech.features import fbank
from surefoot.tasks.speech.text import units
from surefoot.tasks.speech.text.alignment import Alignment

BOTH = {"options.loss": "both", "options.ctc_weight": 1, "train.epochs": 80}
FROM_SCRATCH = {
    "ctc": {"train.minutes": 14.5},  # the whole command stays under 15
    "cr-ctc": {"options.cr_ctc": 0.2, "train.minutes": 14.5},
    "both": BOTH,
    "streaming": BOTH | {"model.name": "tiny-streaming"},
}
PARTS = ["sizes", "unalignable", "speed", *FROM_SCRATCH, "wav2vec2"]
WAV2VEC2 = "facebook/wav2vec2-base-960h"
TIMED_STEPS, SKIPPED_STEPS, BATCH_SECONDS = 16, 3, 100


def train(data, run, settings, *more):
    places = data / "train.jsonl", data / "dev.jsonl", run, run.parent / "cache"
    command = train_command(*places, "--task", "speech", *flags(settings), *more)
    done = measure(command, run.with_suffix(".log"))
    return json.loads(done.stdout) | {"seconds": done.seconds}


def events(run, kind):
    return [entry for entry in an4.read(run / "events.jsonl") if entry["kind"] == kind]


def score(model, file, log, *more):
    scored = json.loads(measure([*SUREFOOT, "eval", model, file, "--json", *more], log).stdout)
    return {key: scored[key] for key in ("wer", "cer", "examples", "excluded")}


def from_scratch(data, name):
    done = train(data, run := data / name, FROM_SCRATCH[name])
    figures = {key: done[key] for key in ("seconds", "steps", "units", "incidents")}
    log = run.with_suffix(".eval")
    heads = ["ctc", "transducer"] if "options.loss" in FROM_SCRATCH[name] else ["ctc"]
    for head, split in itertools.product(heads, ["dev", "test"]):
        chosen = flags({"options.head": head})
        figures[f"{head}, {split}"] = score(run, data / f"{split}.jsonl", log, *chosen)
    return figures


def fine_tuned(data):
    test, run = data / "test.jsonl", empty_folder(data / "wav2vec2")
    before = score(WAV2VEC2, test, data / "log", "--task", "speech")
    settings = {"model.name": WAV2VEC2, "train.steps": 60, "train.eval_every": 60}
    done = train(data, run, settings)
    return {"before": before, "after": score(run, test, data / "log"), "seconds": done["seconds"]}


def five_hundred_tokens(data):
    """AN4's words, and then names that no transcript has."""
    words = sorted({word for row in an4.read(data / "train.jsonl") for word in row["text"].split()})
    tokens = ["<blk>", "<unk>", *words]
    tokens += [f"<spare{n}>" for n in range(500 - len(tokens))]
    (data / "tokens.txt").write_text("".join(f"{t} {n}\n" for n, t in enumerate(tokens)))
    return data / "tokens.txt"


def size(data, preset):
    """Its parameters, and the loss and gradient of one step."""
    few, run = empty_folder(data.with_name("an4-few")), data.with_name("an4-few") / "run"
    for split in "train", "dev":
        rows = an4.read(data / f"{split}.jsonl")[:8]
        an4.write(few / f"{split}.jsonl", [r | {"audio": str(data / r["audio"])} for r in rows])
    settings = {"model.name": preset, "options.loss": "transducer", "train.steps": 1}
    done = train(
        few, run, settings | {"options.units": five_hundred_tokens(data), "batch.size": 10}
    )
    (step,) = events(run, "progress")
    figures = {"parameters": events(run, "start")[0]["parameters"], "dev": done["dev"]["loss"]}
    empty_folder(few)
    return figures | {key: step[key] for key in ("loss", "grad_norm", "skipped")}


def unalignable(data, workers):
    """Every other bad row has as many frames as tokens, and fails only through its repeats."""
    planted, folders = [], [empty_folder(data / name) for name in ("dirty", "clean")]
    for split in "train", "dev":
        rows = [r | {"audio": str(data / r["audio"])} for r in an4.read(data / f"{split}.jsonl")]
        count = round(len(rows) / 50) if split == "train" else 0  # every dev row is scored
        bad = random.Random(0).sample(rows, count)
        an4.write(folders[1] / f"{split}.jsonl", [row for row in rows if row not in bad])
        for number, row in enumerate(bad):
            frames = Alignment(True, None).frames(soundfile.info(row["audio"]).frames)
            words = (["A", "B"] * frames)[: frames + 1] if number % 2 else ["A"] * frames
            row["text"] = " ".join(words)
            planted.append(row["id"])
        an4.write(folders[0] / f"{split}.jsonl", rows)
    settings = {"precision.dtype": "fp16", "train.steps": 200, "train.eval_every": 50}
    settings |= {"options.units": five_hundred_tokens(data), "batch.size": 12}
    found = []
    for folder in folders:
        done = train(folder, folder / "run", settings, "--workers", workers)
        changes = (e for e in events(folder / "run", "incident") if e["code"] == "loss-scale")
        losses = [entry["scores"]["loss"] for entry in events(folder / "run", "evaluation")]
        found.append([[(e["step"], e["scale"]) for e in changes], losses, done["weights_sha256"]])
    named = [row["id"] for row in an4.read(folders[0] / "run/quarantine.jsonl")]
    figures = {"planted": len(planted), "named_exactly": sorted(named) == sorted(planted)}
    return figures | {"same": found[0] == found[1], "scales": found[0][0], "losses": found[0][1]}


def our_speed(data):
    """With everything on: reading audio, filterbanks, augmentation and the guard."""
    run = empty_folder(data / "speed")
    settings = {"model.name": "small", "options.units": five_hundred_tokens(data)}
    settings |= {"batch.size": BATCH_SECONDS, "train.steps": TIMED_STEPS, "train.eval_every": 1000}
    done = train(data, run, settings)
    first, *_, last = (e for e in events(run, "progress") if e["step"] >= SKIPPED_STEPS)
    steps = last["step"] - first["step"]
    return done["units"] / done["steps"] * steps / (last["time"] - first["time"])


def peer_speed(data, command):
    """It is handed finished batches of the same size, sorted by length as ours are."""
    cutter = units.Units(units.read(five_hundred_tokens(data)))
    rows = [
        (fbank.filterbank(decode.read(Clip(str(data / r["audio"])), 16_000)), r["text"])
        for r in an4.read(data / "train.jsonl")
    ]
    rows.sort(key=lambda row: len(row[0]))
    places = np.cumsum([len(features) for features, _ in rows]) // (100 * BATCH_SECONDS)
    batches = [
        [(torch.from_numpy(rows[n][0]), cutter.encode(rows[n][1])[0]) for n in members]
        for members in (np.flatnonzero(places == place) for place in range(places.max()))
    ]
    torch.save(random.Random(0).sample(batches, TIMED_STEPS), data / "batches.pt")
    timed = json.loads(measure([*shlex.split(command), data / "batches.pt"], data / "log").stdout)
    seconds = [sum(len(f) for f, _ in batch) / 100 for batch in torch.load(data / "batches.pt")]
    return sum(seconds[SKIPPED_STEPS:]) / sum(timed[SKIPPED_STEPS:])


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, help="folder with speech/an4.tar.xz")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument(
        "--peer",
        help="a command that trains icefall's small CTC model on a file of batches, each a list "
        "of (filterbanks, token ids), and prints a JSON list of the seconds that each step took",
    )
    args = arguments.parse_args()
    results = Results(args.work / "speech.json")
    data = an4.prepare(args.data, args.work.absolute())
    for part in args.parts:
        if part == "sizes":
            for preset in "small", "medium", "large":
                results.get(preset, size, data, preset)
        elif part == "unalignable":
            for workers in 1, 2:
                results.get(f"unalignable, {workers}", unalignable, data, workers)
        elif part == "speed":
            results.get("our speed", our_speed, data)
            if args.peer:
                results.get("peer speed", peer_speed, data, args.peer)
        elif part == "wav2vec2":
            results.get(part, fine_tuned, data)
        else:
            results.get(part, from_scratch, data, part)


if __name__ == "__main__":
    main()
