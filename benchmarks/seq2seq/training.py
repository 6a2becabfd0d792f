"""Translation and summarisation: speed beside the Trainer, fp16 beside fp32, and added terms."""

import json
import math
from pathlib import Path

import torch
import transformers

from benchmarks.baselines import seq2seq_peer
from benchmarks.common.harness import (
    SUREFOOT,
    Results,
    empty_folder,
    flags,
    measure,
    parser,
    train_command,
)
from benchmarks.seq2seq.t5_fp16 import first_lines

T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
TRANSLATE, PAIRS_A_STEP, STEPS = "translate English to German: ", 32, 30
TERMS = {"Hund": "Wauzling", "Hemd": "Knöpfrock", "Straße": "Rollbahnung"}
SUMMARIES = {"options.prefix": '"summarize:"', "options.eval_target_length": 64}


def train(folder, data, dev, model, settings):
    more = "--task", "seq2seq", "--model", model, *flags(settings)
    done = measure(
        train_command(data, dev, folder / "run", folder / "cache", *more), folder / "log"
    )
    return json.loads(done.stdout) | {"seconds": done.seconds}


def evaluate(model, data, folder, *more):
    command = [*SUREFOOT, "eval", model, data, "--task", "seq2seq", "--json", *more]
    return json.loads(measure(command, folder / "eval.log").stdout)


def captions(data):
    files = (data / f"translation/multi30k/train.{side}.gz" for side in ("en", "de"))
    english, german = (first_lines(file, PAIRS_A_STEP * STEPS) for file in files)
    return [(TRANSLATE + en, de) for en, de in zip(english, german, strict=True)]


def our_speed(work, pairs):
    """The same pairs in as many steps, so a step has 32 of them on average."""
    folder, tokenizer = empty_folder(work / "speed"), transformers.AutoTokenizer.from_pretrained(T5)
    for name, some in ("train", pairs), ("dev", pairs[:2]):
        rows = (json.dumps({"source": one, "target": other}) + "\n" for one, other in some)
        (folder / f"{name}.jsonl").write_text("".join(rows))
    sources, targets = (
        sum(map(len, tokenizer(side).input_ids)) for side in zip(*pairs, strict=True)
    )
    half_a_pair = (sources + targets) / len(pairs) / 2  # what a batch falls short of its size by
    size = math.ceil((sources + targets) / STEPS + half_a_pair)
    settings = {"batch.size": size, "train.epochs": 1, "train.eval_every": 1000}
    done = train(folder, folder / "train.jsonl", folder / "dev.jsonl", T5, settings)
    return {
        "steps": done["steps"],
        "rate": targets / done["train_seconds"],
        "target_tokens": targets,
    }


def speed(results, work, data):
    pairs = captions(data)
    results.get("speed: Surefoot", our_speed, work, pairs)
    for name, grouped in ("defaults", False), ("length grouping", True):
        peer = T5, pairs, work / "speed", PAIRS_A_STEP, -1, grouped
        results.get(f"speed: Trainer, {name}", seq2seq_peer.train, *peer)


def fine_tuned(work, papers, dtype):
    folder = work / f"scitldr-{dtype}"
    folder.mkdir(exist_ok=True)  # a stopped run resumes
    settings = SUMMARIES | {"train.epochs": 1, "precision.dtype": dtype, "train.eval_every": 1000}
    dev = folder / "dev.jsonl"  # scored once, at the end, so it chooses nothing
    if not dev.exists():
        dev.write_text("\n".join(first_lines(papers / "dev.jsonl.gz", 32)))
    done = train(folder, papers / "train.jsonl.gz", dev, FLAN, settings)
    kept = {key: done[key] for key in ("steps", "train_seconds", "incidents", "excluded", "dev")}
    return kept | {"test": evaluate(folder / "run", papers / "test.jsonl.gz", folder)}


def summaries(results, work, data):
    papers = data / "summarisation/scitldr_a"
    for dtype in ("fp16", "fp32"):
        results.get(f"SciTLDR in {dtype}", fine_tuned, work, papers, dtype)
    results.get(
        "SciTLDR untuned", evaluate, FLAN, papers / "test.jsonl.gz", work, *flags(SUMMARIES)
    )
    rows = map(json.loads, first_lines(papers / "train.jsonl.gz", 5))
    pairs = [("summarize: " + " ".join(row["source"]), row["target"][0]) for row in rows]
    peer = FLAN, pairs, work / "speed", 1, 5, False, True, 16
    results.get("SciTLDR: Trainer under fp16 autocast", seq2seq_peer.train, *peer)


def added_terms(work, data):
    """Each term takes the place of a word in the German captions, which have never had it."""
    folder = empty_folder(work / "terms")
    (folder / "terms.txt").write_text("\n".join(TERMS.values()))
    change = "ckpt", "update-vocab", T5, "--vocab", folder / "terms.txt", "--out", folder / "new"
    said = json.loads(
        measure([*SUREFOOT, *change, "--task", "seq2seq", "--json"], folder / "log").stdout
    )
    before, after = (logits(source, captions(data)[:8]) for source in (T5, folder / "new"))
    for split, count in ("train", 150), ("val", 10):
        sides = (
            first_lines(data / f"translation/multi30k/{split}.{s}.gz", None) for s in ("en", "de")
        )
        pairs, rows = list(zip(*sides, strict=True)), []
        for word, term in TERMS.items():
            some = [(en, de) for en, de in pairs if f" {word} " in de][:count]
            rows += [
                {"source": TRANSLATE + en, "target": de.replace(f" {word} ", f" {term} ")}
                for en, de in some
            ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train(folder, folder / "train.jsonl", folder / "val.jsonl", folder / "new", {})
    produced = {}
    for name in "new", "run":
        command = [*SUREFOOT, "predict", folder / name, folder / "val.jsonl"]
        outputs = map(json.loads, measure(command, folder / "log").stdout.splitlines())
        produced[name] = sum(
            any(term in row["target"] and term in output["target"] for term in TERMS.values())
            for row, output in zip(rows, outputs, strict=True)
        )
    return {
        "added": said["added"],
        "logit_difference": float((after - before)[..., : said["kept"]].abs().max()),
        "sentences": len(rows),
        "with the term, before and after": list(produced.values()),
    }


@torch.no_grad()
def logits(source, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sources, targets = map(list, zip(*pairs, strict=True))
    inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(source)(**inputs).logits


def main():
    arguments, parts = parser(__doc__), ["speed", "summaries", "terms"]
    arguments.add_argument("data", type=Path, help="folder with translation/ and summarisation/")
    arguments.add_argument("--parts", nargs="+", default=parts, choices=parts)
    args = arguments.parse_args()
    results = Results(args.work / "seq2seq.json")
    if "speed" in args.parts:
        speed(results, args.work, args.data)
    if "summaries" in args.parts:
        summaries(results, args.work, args.data)
    if "terms" in args.parts:
        results.get("Added terms", added_terms, args.work, args.data)


if __name__ == "__main__":
    main()
