"""Three minutes of digit strings, with the defaults and no dev set: WER, and the words' times.

Each seed has its own speaker and words. A word's time is right if it lies within 0.2 s of its true
span. Only utterances that are transcribed rightly count for that.
"""

import json
from pathlib import Path

import jiwer

from benchmarks.common.harness import SUREFOOT, Results, empty_folder, measure, parser
from benchmarks.datasets import an4, digit_strings

TOLERANCE = 0.2


def run(work, data, vocabulary, seed, split, settings):
    corpus = digit_strings.prepare(data, work, vocabulary, seed)
    folder = empty_folder(work / f"small-{vocabulary}-{seed}")
    command = [*SUREFOOT, "train", "--task", "speech", "--train", corpus / "train.jsonl"]
    for setting in f"seed={seed}", f"data.cache_dir={folder / 'cache'}", *settings:
        command += ["--set", setting]
    seconds = measure([*command, "--out", folder / "run"], folder / "train.log").seconds
    file, timed = corpus / f"{split}.jsonl", ["--set", "options.timestamps=true"]
    printed = measure([*SUREFOOT, "predict", folder / "run", file, *timed], folder / "log").stdout
    rows, results = an4.read(file), [json.loads(line) for line in printed.splitlines()]
    errors = jiwer.process_words(*([one["text"] for one in side] for side in (rows, results)))
    in_time = [
        start - TOLERANCE <= word["start"] and word["end"] <= end + TOLERANCE
        for row, result in zip(rows, results, strict=True)
        if row["text"] == result["text"]
        for word, (start, end) in zip(result["words"], row["times"], strict=True)
    ]
    counts = {name: getattr(errors, name) for name in ("substitutions", "deletions", "insertions")}
    times = {"timed": len(in_time), "in time": sum(in_time)}
    return {"seconds": seconds, "wer": 100 * errors.wer, **counts, **times}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, help="folder with speech/fsdd.tar.xz")
    arguments.add_argument("--words", type=int, nargs="+", default=[2, 10])
    arguments.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments.add_argument("--split", choices=["dev", "test"], default="test")
    arguments.add_argument("--set", nargs="+", default=[], help="settings for the runs")
    args = arguments.parse_args()
    results = Results(args.work / f"small_corpora-{args.split}.json")
    for seed in args.seeds:
        for words in args.words:
            given = args.work, args.data, words, seed, args.split, args.set
            results.get(" ".join([f"{words} words, seed {seed}", *args.set]), run, *given)


if __name__ == "__main__":
    main()
