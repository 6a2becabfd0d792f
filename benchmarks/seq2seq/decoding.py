"""Beam search beside CTranslate2 and transformers' `generate`, on the same models and sentences.

Each engine has every core, and is timed from raw text to text with its model loaded: the better
of two runs. CTranslate2 is tried with one translator on all cores, and with one for each core.
"""

import json
import time
from dataclasses import replace
from operator import eq
from pathlib import Path

import ctranslate2
import torch
from tokenizers import Tokenizer

import surefoot
from benchmarks.common.harness import SUREFOOT, Results, empty_folder, measure, parser
from benchmarks.seq2seq.t5_fp16 import first_lines
from benchmarks.seq2seq.training import T5, TRANSLATE
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.seq2seq.passes import Passes

BEAM = 4


def timed(translate, texts, turns=2):
    translate(texts[:2])
    seconds = []
    for _ in range(turns):
        start = time.perf_counter()
        outputs = translate(texts)
        seconds.append(time.perf_counter() - start)
    return min(seconds), outputs


def in_ctranslate2(folder, translators):
    threads = torch.get_num_threads() // translators
    engine = ctranslate2.Translator(str(folder), inter_threads=translators, intra_threads=threads)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    options = json.loads((folder / "decoding.json").read_bytes())["options"] | {"beam_size": BEAM}

    def translate(texts):
        tokens = [one.tokens for one in tokenizer.encode_batch(texts)]
        results = engine.translate_batch(tokens, max_batch_size=32, **options)
        ids = [list(map(tokenizer.token_to_id, one.hypotheses[0])) for one in results]
        return [text.strip() for text in tokenizer.decode_batch(ids)]

    return translate


def compare(work, model, texts):
    folder, loaded = (
        empty_folder(work / "decoding"),
        surefoot.load(model, task="seq2seq", beam=BEAM),
    )

    def ours(some):
        return [result["target"] for result in loaded.predict(some)]

    seconds, outputs = timed(ours, texts)
    figures = {"Surefoot": seconds}
    saved = SavedModel.find(Path(model), "seq2seq")
    replace(saved, folder=folder / "model").write(loaded.module, None)
    for dtype in "fp32", "int8":
        surefoot.export(folder / "model", folder / dtype, format="ctranslate2", dtype=dtype)
        counts = 1, torch.get_num_threads()
        seconds, theirs = min(timed(in_ctranslate2(folder / dtype, n), texts) for n in counts)
        figures |= {
            f"CTranslate2 {dtype}": seconds,
            f"same as {dtype}": sum(map(eq, outputs, theirs)),
        }
    (folder / "inputs.txt").write_text("\n".join(texts))
    command = [*SUREFOOT, "predict", folder / "model", folder / "inputs.txt", "--beam", BEAM]
    figures["the whole command"] = measure(command, folder / "log").seconds
    loaded.module.passes = Passes(loaded.module.network)
    seconds, stock = timed(ours, texts, 1)
    return figures | {"generate": seconds, "same as generate": sum(map(eq, outputs, stock))}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("data", type=Path, help="folder with translation/multi30k")
    arguments.add_argument("run", type=Path, help="a run of the tiny preset on Multi30k")
    args = arguments.parse_args()
    results = Results(args.work / "decoding.json")
    texts = first_lines(args.data / "translation/multi30k/test_2016_flickr.en.gz", 1000)
    results.get("tiny, 1,000 sentences", compare, args.work, args.run, texts)
    texts = [TRANSLATE + text for text in texts[:200]]
    results.get("t5-small, 200 sentences", compare, args.work, T5, texts)


if __name__ == "__main__":
    main()
