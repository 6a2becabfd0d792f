"""Each export beside `predict`, in a new environment that has only what its manual names.

The models are trained briefly, and have not seen the inputs. All of it runs on one thread.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import sacrebleu

from benchmarks.common.harness import (
    ROOT,
    SUREFOOT,
    Results,
    empty_folder,
    flags,
    measure,
    parser,
    train_command,
)
from benchmarks.datasets import an4, fsdd, ner_corpora
from benchmarks.seq2seq.t5_fp16 import first_lines
from surefoot.utils.files import size_of

HERE = Path(__file__).parent
LANGUAGES = {"options.source": "en", "options.target": "de"}
TUNING = LANGUAGES | {"train.steps": 10, "batch.size": 512, "options.max_target_length": 48}
PREFIX = {"options.prefix": '"translate English to German:"'}
CASES = {  # the corpus, the model, its settings, and how many of the inputs to take
    "addresses": ("usaddress", "fast", {}, None),
    "distilbert": ("usaddress", "distilbert/distilbert-base-uncased", {"train.steps": 40}, 146),
    "zipformer": (
        "fsdd",
        "tiny",
        {"train.steps": 400, "batch.size": 16, "options.units": "words"},
        None,
    ),
    "wav2vec2": ("an4", "facebook/wav2vec2-base-960h", {"train.steps": 60}, 60),
    "transformer": ("multi30k", "tiny", LANGUAGES | {"train.steps": 526}, None),
    "t5": ("multi30k", "google-t5/t5-small", TUNING | PREFIX, 200),
}
DEV_PAIRS = 16
TASKS = {"fsdd": "speech", "an4": "speech", "multi30k": "seq2seq"}


def prepare(name, data, work):
    """The files to train and evaluate on, and the inputs."""
    if name in ("an4", "fsdd"):
        folder = (an4 if name == "an4" else fsdd).prepare(data, work)
        inputs = [str(folder / row["audio"]) for row in an4.read(folder / "test.jsonl")]
        return folder / "train.jsonl", folder / "dev.jsonl", inputs
    if name == "multi30k":
        folder = data / "translation/multi30k"
        sides = (first_lines(folder / f"val.{side}.gz", DEV_PAIRS) for side in ("en", "de"))
        rows = [{"en": en, "de": de} for en, de in zip(*sides, strict=True)]
        dev = an4.write(work / "multi30k-dev.jsonl", rows)
        return folder / "train.en.gz", dev, unseen(folder / "val.en.gz")
    splits = ner_corpora.load(data, name)
    for split in "train", "dev":
        ner_corpora.write(splits[split], work / f"{name}-{split}.jsonl")
    texts = [" ".join(tokens) for tokens, _ in splits["test"] + splits.get("us50", [])]
    return work / f"{name}-train.jsonl", work / f"{name}-dev.jsonl", texts


def unseen(file):
    return first_lines(file, 1014)[DEV_PAIRS:]


def train(folder, files, task, model, settings):
    if not (folder / "run/summary.json").exists():
        more = "--task", task, "--model", model, "--workers", 1
        more += (*flags(settings | {"parallel.threads": 1}),)
        measure(train_command(*files, folder / "run", folder / "cache", *more), folder / "log")
    summary = json.loads((folder / "run/summary.json").read_text())
    return {"steps": summary["steps"], summary["best"]["metric"]: summary["best"]["score"]}


def export(folder, name, *options):
    command = [*SUREFOOT, "export", folder / "run", "--out", empty_folder(folder / name), "--json"]
    done = measure([*command, *options], folder / "log")
    said = json.loads(done.stdout)
    return {"seconds": done.seconds, "mb": said["bytes"] / 1e6, "difference": said["difference"]}


def environment(work, name, *wanted):
    """Its Python, and its megabytes. It has no pip of its own."""
    folder = work / "environments" / name
    if not (folder / "done").exists():
        measure([sys.executable, "-m", "venv", "--without-pip", folder], work / "log")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
        measure([*pip, "-c", ROOT / "constraints.txt", *wanted], work / "log")
        (folder / "done").touch()
    return folder / "bin/python", size_of(folder) / 1e6


def consume(python, consumer, model, inputs, *more):
    file = model.with_name("inputs.json")
    file.write_text(json.dumps(inputs))
    command = [python, "-I", HERE / "export_consumers.py", consumer, model, file, *more]
    return json.loads(measure(command, model.with_name("log")).stdout)


def predicted(folder, name, inputs, *more):
    """What Surefoot makes of the run. It is kept, since several exports are held against it."""
    if not (file := folder / f"{name}.json").exists():
        run = folder / "run"
        file.write_text(json.dumps(consume(sys.executable, "surefoot", run, inputs, *more)))
    return json.loads(file.read_text())


def beside(ours, theirs):
    expected, found = ours["results"], theirs["results"]
    for result in [*expected, *found]:
        for span in result.get("spans", ()):
            span.pop("confidence", None)  # its last digit is rounding
    same = sum(one == other for one, other in zip(expected, found, strict=True))
    costs = {key: [theirs[key], ours[key]] for key in theirs if key != "results"}
    return {"same": same, "of": len(expected), "export, predict": costs}


def as_safetensors(folder, inputs, dtype):
    made = export(folder, dtype, "--dtype", dtype)
    theirs = consume(sys.executable, "surefoot", folder / dtype, inputs)
    empty_folder(folder / dtype)
    return made | beside(predicted(folder, "texts", inputs), theirs)


def served(folder, name, inputs, format, *also):
    out = folder / format
    names = [line.partition(">")[0] for line in (out / "requirements.txt").read_text().split()]
    needs = "-r", out / "requirements.txt", *out.glob("*.whl"), *also
    python, size = environment(folder.parent, "-".join([*names, *also]), *needs)
    ours = predicted(folder, name, inputs)
    found = beside(ours, consume(python, format, out, inputs)) | {"environment_mb": size}
    return found | {
        "not empty": sum(bool(one.get("spans", one["text"])) for one in ours["results"])
    }


def translated(folder, inputs, beam, references):
    python, size = environment(folder.parent, "ctranslate2", "ctranslate2", "tokenizers")
    theirs = consume(python, "ctranslate2", folder / "ctranslate2", inputs, beam)
    ours = predicted(folder, f"texts{beam}", inputs, beam)
    ours["results"] = [{"target": one["target"]} for one in ours["results"]]
    targets = ([one["target"] for one in side["results"]] for side in (theirs, ours))
    bleu = [sacrebleu.corpus_bleu(side, [references[: len(side)]]).score for side in targets]
    return beside(ours, theirs) | {"bleu: export, predict": bleu, "environment_mb": size}


def run_case(results, work, data, case):
    corpus, model, settings, most = CASES[case]
    (folder := work / case).mkdir(exist_ok=True)
    *files, inputs = prepare(corpus, data, work)
    task, inputs = TASKS.get(corpus, "tagging"), inputs[:most]

    def get(name, compute, *arguments):
        results.get(f"{case}: {name}", partial(compute, folder), *arguments)

    get("training", train, files, task, model, settings)
    formats = {"tagging": ["onnx", "spacy"], "speech": ["onnx"], "seq2seq": ["ctranslate2"]}[task]
    for format in formats:
        get(f"export to {format}", export, format, "--format", format)
        if task != "seq2seq":
            get(format, served, "texts", inputs, format)
    if task == "tagging":
        get("onnx, tokens", served, "tokens", [{"tokens": one.split()} for one in inputs], "onnx")
    if case == "addresses":
        many = inputs * 10  # no consumer remembers an input
        results.get(f"{case}: words of many", lambda: sum(len(one.split()) for one in many))
        for how in ["onnx"], ["onnx", "numba"], ["spacy"]:
            get(f"{' with '.join(how)}, many", served, "many", many, *how)
    if task == "seq2seq":
        references = unseen(data / "translation/multi30k/val.de.gz")
        for beam in "1", "4":
            get(f"ctranslate2, beam {beam}", translated, inputs, beam, references)
    if case in ("addresses", "zipformer"):
        for dtype in "fp32", "fp16", "bf16":
            get(dtype, as_safetensors, inputs, dtype)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, help="folder with ner/, speech/ and translation/")
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = arguments.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    results = Results(args.work / "exports.json")
    for case in args.cases:
        run_case(results, args.work.resolve(), args.data.resolve(), case)


if __name__ == "__main__":
    main()
