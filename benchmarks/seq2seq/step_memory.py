"""The peak memory of one forward and backward pass with 32,000 subwords, beside transformers' own.

It is the growth of the resident size, in a process of its own, on sentences of 10 to 30 tokens.
"""

import json
import resource
import sys

import psutil
import torch

from benchmarks.common.harness import Results, measure, parser, python_module
from surefoot.tasks.seq2seq import factory
from surefoot.tasks.seq2seq.passes import Passes
from surefoot.tasks.seq2seq.presets import PRESETS
from surefoot.tasks.vocab import files

SUBWORDS, PAIRS = 32_000, 100


def one_pass(preset, path):
    vocabulary = files.of("words", [f"w{number}" for number in range(SUBWORDS - 4)])
    spec = {"preset": PRESETS[preset], "dropout": None, "vocabulary": vocabulary}
    model = factory.build(spec, preset).train()
    if path == "stock":
        model.passes = Passes(model.network)
    torch.manual_seed(0)
    lengths = torch.randint(10, 31, (PAIRS,)).tolist()
    rows = [torch.randint(4, SUBWORDS, (length,)).tolist() for length in lengths]
    model.loss(model.pad(rows[:1], 64), model.pad(rows[:1], 64), 0.1).backward()
    model.zero_grad()
    before = psutil.Process().memory_info().rss
    model.loss(model.pad(rows, 64), model.pad(rows, 64), 0.1).backward()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def compare(work, preset):
    command = [*python_module("benchmarks.seq2seq.step_memory"), "--one", preset]
    return {
        path: json.loads(measure([*command, path], work / "step_memory.log").stdout)
        for path in ("stock", "packed")
    }


def main():
    if sys.argv[1] == "--one":
        print(one_pass(*sys.argv[2:]))
        return
    work = parser(__doc__).parse_args().work
    results = Results(work / "step_memory.json")
    for preset in "tiny", "small", "base":
        results.get(preset, compare, work, preset)


if __name__ == "__main__":
    main()
