"""Marian, through `pymarian` in an environment of its own, on the shape of a Surefoot preset."""

import re
import signal
import subprocess
import time

import sacrebleu

from benchmarks.common.harness import measure

_TRAIN = "import sys, _pymarian; _pymarian.Trainer(sys.argv[1]).train()"
_TRANSLATE = (
    "import sys, _pymarian; lines = open(sys.argv[2]).read().splitlines(); "
    "print(*_pymarian.Translator(sys.argv[1]).translate(lines), sep='\\n')"
)
_PROGRESS = re.compile(r"Ep\. (\d+) : Up\. (\d+) .* Time ([\d.]+)s : ([\d.]+) words/s")


def _flags(options):
    return " ".join(f"--{name} {value}" for name, value in options.items())


def train(python, folder, files, shape, subwords, recipe, minutes, threads):
    """Train for `minutes` from the first update. `files` are the source and the target."""
    options = {
        "type": "transformer",
        "model": folder / "model.npz",
        "train-sets": " ".join(map(str, files)),
        "vocabs": f"{folder / 'vocab.spm'} {folder / 'vocab.spm'}",
        "dim-vocabs": f"{subwords} {subwords}",
        "dim-emb": shape["width"],
        "enc-depth": shape["layers"],
        "dec-depth": shape.get("decoder_layers", shape["layers"]),
        "transformer-heads": shape["heads"],
        "transformer-dim-ffn": shape["feed_forward"],
        "transformer-ffn-activation": "relu",
        "tied-embeddings-all": "",
        "label-smoothing": 0.1,
        "cost-type": "ce-mean-words",
        "optimizer-params": "0.9 0.98 1e-9",
        "clip-norm": 0,
        "max-length": 256,
        "mini-batch": 1000,
        "maxi-batch": 30,
        "shuffle-in-ram": "",
        "sync-sgd": "",
        "cpu-threads": threads,
        "workspace": 1000,
        "disp-freq": 10,
        "save-freq": 10**6,
        "seed": 1,
    }
    log = folder / "train.log"
    with log.open("w") as stream:
        command = [python, "-c", _TRAIN, _flags(options | recipe)]
        process = subprocess.Popen(command, stdout=stream, stderr=stream)
        while "Training started" not in log.read_text("latin-1") and process.poll() is None:
            time.sleep(0.2)
        try:
            process.wait(60 * minutes)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # it saves the model, and exits
            process.wait()
    lines = _PROGRESS.findall(log.read_text("latin-1"))
    seconds = [float(line[2]) for line in lines[1:]]
    tokens = sum(float(line[2]) * float(line[3]) for line in lines[1:])
    counts = {"epoch": int(lines[-1][0]), "steps": int(lines[-1][1]), "target_tokens": tokens}
    return counts | {"rate": tokens / sum(seconds)}


def bleu(python, folder, source, target, threads):
    options = {
        "models": folder / "model.npz",
        "vocabs": f"{folder / 'vocab.spm'} {folder / 'vocab.spm'}",
        "beam-size": 4,
        "normalize": 1,
        "mini-batch": 32,
        "maxi-batch": 100,
        "maxi-batch-sort": "src",
        "cpu-threads": threads,
    }
    done = measure([python, "-c", _TRANSLATE, _flags(options), source], folder / "translate.log")
    outputs, references = done.stdout.splitlines(), target.read_text().splitlines()
    assert len(outputs) == len(references)
    return sacrebleu.corpus_bleu(outputs, [references]).score
