"""Multi30k English to German from scratch: speed and BLEU beside Marian, and the other presets.

Marian trains the shape of `tiny`. Its recipe is the one of `RECIPES` with the best dev BLEU after
a short run on one core. Minutes are those of the training loop. BLEU is sacreBLEU's, raw and cased.
"""

import gzip
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

from benchmarks.baselines import marian_peer
from benchmarks.common.harness import Results, empty_folder, parser
from benchmarks.packaging.exports import environment
from benchmarks.seq2seq.training import evaluate, train
from surefoot.tasks.seq2seq.presets import PRESETS, VOCABULARY_SIZES

LANGUAGES = {"options.source": "en", "options.target": "de"}
SHAPE, SUBWORDS, CORES = PRESETS["tiny"], VOCABULARY_SIZES["tiny"], torch.get_num_threads()
MINUTES, TUNING_MINUTES, SPEED_MINUTES, TARGET_TOKENS = 20, 2.5, 1, 1024
NORMS = {
    "pre-norm": {
        "transformer-preprocess": "n",
        "transformer-postprocess": "da",
        "transformer-postprocess-top": "n",
    },
    "post-norm": {},
}
RECIPES = [(1e-3, 500, "pre-norm"), (2e-3, 500, "pre-norm"), (2e-3, 1000, "pre-norm")]
RECIPES += [(4e-3, 1000, "pre-norm"), (1e-3, 500, "post-norm"), (2e-3, 1000, "post-norm")]
"""The learning rate, the target tokens of a step, and the place of the layer norms."""


def unpacked(work, data):
    folder = work / "multi30k-text"
    folder.mkdir(exist_ok=True)
    for file in (data / "translation/multi30k").glob("*.gz"):
        (folder / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return folder


def marian(work, corpus, recipe, minutes, threads, splits):
    python, _ = environment(work, "marian", "pymarian")
    lr, tokens, norm = recipe
    folder = empty_folder(work / f"marian-{lr}-{tokens}-{norm}-{minutes}")
    warmup = round(minutes * threads * 15_000 / tokens)  # about a twelfth of the run
    options = {"learn-rate": lr, "lr-warmup": warmup, "lr-decay-inv-sqrt": 2 * warmup}
    options |= {"mini-batch-words": tokens, "transformer-dropout": SHAPE["dropout"]}
    options |= {"exponential-smoothing": 1 / warmup} | NORMS[norm]
    files = corpus / "train.en", corpus / "train.de"
    figures = marian_peer.train(python, folder, files, SHAPE, SUBWORDS, options, minutes, threads)
    for split in splits:
        sides = corpus / f"{split}.en", corpus / f"{split}.de"
        figures[split] = marian_peer.bleu(python, folder, *sides, threads)
    return figures


def tune_marian(results, work, corpus):
    """Return the best recipe."""

    def dev_bleu(recipe):
        given = work, corpus, recipe, TUNING_MINUTES, 1, ["val"]
        return results.get(f"Marian: {recipe}", marian, *given)["val"]

    environment(work, "marian", "pymarian")
    with ThreadPoolExecutor(CORES) as pool:
        return max(zip(pool.map(dev_bleu, RECIPES), RECIPES, strict=True))[1]


def ours(work, corpus, preset, settings, test=True):
    folder = empty_folder(work / f"multi30k-{preset}-{settings['train.minutes']}")
    done = train(folder, corpus / "train", corpus / "val", preset, LANGUAGES | settings)
    kept = "seconds", "train_seconds", "steps", "examples", "units", "incidents", "dev"
    figures = {key: done[key] for key in kept}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "run/model")
    source, target = (
        sum(map(len, tokenizer((corpus / f"train.{side}").read_text().splitlines()).input_ids))
        for side in ("en", "de")
    )
    figures["rate"] = done["units"] * target / (source + target) / done["train_seconds"]
    if test:
        figures["test"] = evaluate(folder / "run", corpus / "test_2016_flickr", folder)
    return figures


def product_limit():
    """The target tokens a second of `tiny`, if its weights' products were all of the work.

    They are timed in their own shapes on every core, with as many source tokens as target ones.
    """
    width, inner, encoder = SHAPE["width"], SHAPE["feed_forward"], SHAPE["layers"]
    decoder = SHAPE.get("decoder_layers", encoder)
    shapes = [(width, width)] * (4 * encoder + 8 * decoder) + [(SUBWORDS, width)]
    shapes += [(inner, width), (width, inner)] * (encoder + decoder)
    tokens = TARGET_TOKENS // CORES
    operands = [(torch.randn(tokens, n), torch.randn(m, n)) for m, n in shapes]

    def run(_):
        torch.set_num_threads(1)
        start = time.perf_counter()
        for x, weight in operands * 50:
            y = x @ weight.T
            y @ weight, y.T @ x
        return 50 * tokens / (time.perf_counter() - start)

    with ThreadPoolExecutor(CORES) as pool:
        rate = sum(pool.map(run, range(CORES)))
    torch.set_num_threads(CORES)
    return rate


def main():
    arguments, parts = (
        parser(__doc__),
        ["tuning", "speed", "marian", "tiny", "lstm", "small", "base"],
    )
    arguments.add_argument("data", type=Path, help="folder with translation/multi30k")
    arguments.add_argument("--parts", nargs="+", default=parts, choices=parts)
    args = arguments.parse_args()
    results, work = Results(args.work / "multi30k.json"), args.work
    corpus = unpacked(work, args.data)
    if {"tuning", "marian"}.intersection(args.parts):
        best = tune_marian(results, work, corpus)
    if "speed" in args.parts:
        recipe, settings = (2e-3, TARGET_TOKENS, "pre-norm"), {"batch.size": 2 * TARGET_TOKENS}
        settings |= {"train.minutes": SPEED_MINUTES, "train.eval_every": 10**6}
        results.get("speed: Marian", marian, work, corpus, recipe, SPEED_MINUTES, CORES, [])
        results.get("speed: Surefoot", ours, work, corpus, "tiny", settings, False)
        results.get("speed: products alone", product_limit)
    if "marian" in args.parts:
        splits = ["val", "test_2016_flickr"]
        results.get("Marian", marian, work, corpus, best, MINUTES, CORES, splits)
    for preset, minutes in {"tiny": MINUTES, "lstm": 30, "small": 15, "base": 30}.items():
        if preset in args.parts:
            results.get(preset, ours, work, corpus, preset, {"train.minutes": minutes})


if __name__ == "__main__":
    main()
