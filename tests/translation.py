"""Small encoder-decoders with planted overflow, and the seq2seq task with planted faults."""

import math
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from surefoot.data.cache import Cache
from surefoot.data.ingest import ingest
from surefoot.tasks.registry import Reading, Recipe
from surefoot.tasks.seq2seq.sentences import pairs
from surefoot.tasks.seq2seq.task import Seq2Seq
from surefoot.tasks.vocab import files, tokenizer

WORDS = sorted({word for pair in pairs(3000, 0) for text in pair.values() for word in text.split()})
FEED_FORWARD = "encoder.block.1.layer.1.DenseReluDense"
ATTENTION = "decoder.block.0.layer.0.SelfAttention"
PLANTS = {
    "after": {f"{FEED_FORWARD}.wo": 1e5},
    "before": {f"{FEED_FORWARD}.wi_1": 3e4},
    "scores": {f"{ATTENTION}.q": 300, f"{ATTENTION}.k": 300},
}


def network(kind, size):
    torch.manual_seed(0)
    ids = {"vocab_size": size, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    if kind in ("bart", "marian"):
        halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
        shape = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in halves.items()}
        shape |= {"max_position_embeddings": 20, "forced_eos_token_id": None}
    else:
        shape = {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
        shape |= {} if kind == "t5" else {"feed_forward_proj": "gated-gelu"}
        ids |= {} if kind == "t5" else {"tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind.partition("-")[0], d_model=32, **ids, **shape)
    made = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind in ("t5-v1.1", "mt5"):
        made.lm_head.weight = torch.nn.Parameter(torch.randn(size, 32) * 0.2)
    return made


def pretrained(folder, kind, plant=None):
    """A model folder as stock transformers writes it."""
    cutter = tokenizer.make(files.of("words", WORDS))
    made = network(kind, len(cutter))
    for name, factor in PLANTS.get(plant, {}).items():
        made.get_submodule(name).weight.data *= factor
    made.save_pretrained(folder)
    cutter.save_pretrained(folder)
    return folder


def prepared(folder, file, **options):
    """The task, its model, the spec and the cached corpus, as a worker has them."""
    recipe = Recipe("seq2seq", options)
    task = recipe.create()
    vocabulary = task.vocabulary([file], None)
    with Cache(folder / "cache", 10**12) as cache:
        (corpus,), _ = ingest([[file]], Reading(recipe, vocabulary, None), cache, 1)
    corpus = replace(corpus, vocabulary=vocabulary)
    spec = task.describe(corpus)
    return task, task.build(spec).train(), spec, corpus


class Faulty(Seq2Seq):
    """Rows are at fault by their id. At its `at`th step, once, a weight becomes NaN."""

    def __init__(self, model: str = "tiny", at: int = 0, marker: str = ""):
        super().__init__(model, max_target_length=16, beam=1)
        self._at, self._marker, self._steps = at, Path(marker), 0

    def before_step(self, model, progress):
        self._steps += 1
        if self._steps == self._at and not self._marker.exists():
            self._marker.touch()
            model.network.get_input_embeddings().weight.data[5, 0] = math.nan
        return {}

    def collate(self, model, rows):
        names = " ".join(filter(None, rows["_id"].to_pylist()))
        torch.empty(("huge" in names) << 36, dtype=torch.uint8)
        batch = super().collate(model, rows)
        return batch._replace(references=names) if model.training else batch

    def loss(self, model, batch):
        total, weight = super().loss(model, batch)
        if "gradient" in batch.references:
            total = total + (total - total.detach()).abs().sqrt()
        return total * (math.nan if "loss" in batch.references else 1), weight
