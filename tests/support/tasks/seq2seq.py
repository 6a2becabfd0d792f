"""Small encoder-decoders with planted overflow, and the seq2seq task with planted faults."""

import math
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from surefoot.checkpoints.store import Store
from surefoot.data.cache import Cache
from surefoot.data.ingest import ingest
from surefoot.tasks.registry import ReaderFactory, TaskConfig
from surefoot.tasks.seq2seq import factory
from surefoot.tasks.seq2seq.demo_data import pairs
from surefoot.tasks.seq2seq.presets import PRESETS
from surefoot.tasks.seq2seq.task import Seq2Seq
from surefoot.tasks.seq2seq.translator import Translator
from surefoot.tasks.vocab import files, tokenizer
from tests.support.tasks import faulty

WORDS = sorted({word for pair in pairs(3000, 0) for text in pair.values() for word in text.split()})
FEED_FORWARD = "encoder.block.1.layer.1.DenseReluDense"
ATTENTION = "decoder.block.0.layer.0.SelfAttention"
PLANTS = {
    "after": {f"{FEED_FORWARD}.wo": 1e5},
    "before": {f"{FEED_FORWARD}.wi_1": 3e4},
    "scores": {f"{ATTENTION}.q": 300, f"{ATTENTION}.k": 300},
}


def network(kind, size, **settings):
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
    shape |= {"d_model": 32, **settings}
    config = transformers.AutoConfig.for_model(kind.partition("-")[0], **ids, **shape)
    made = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if kind in ("t5-v1.1", "mt5"):
        made.lm_head.weight = torch.nn.Parameter(torch.randn(size, 32) * 0.2)
    return made


def pretrained(folder, kind, plant=None):
    """A model folder as stock transformers writes it."""
    text_tokenizer = tokenizer.make(files.of("words", WORDS))
    made = network(kind, len(text_tokenizer))
    for name, factor in PLANTS.get(plant, {}).items():
        made.get_submodule(name).weight.data *= factor
    made.save_pretrained(folder)
    text_tokenizer.save_pretrained(folder)
    return folder


def translator(kind, dropout=0.0, gain=3):
    """A small, random preset or T5. A preset's weights are large, so that its input matters."""
    vocabulary = files.of("words", WORDS)
    if kind not in PRESETS:
        text_tokenizer = tokenizer.make(vocabulary)
        made = network(kind, len(text_tokenizer), dropout_rate=dropout)
        return Translator(made, text_tokenizer).train()
    torch.manual_seed(0)
    preset = PRESETS[kind] | {"width": 32, "layers": 2, "decoder_layers": 2, "feed_forward": 64}
    model = factory.build({"preset": preset, "dropout": dropout, "vocabulary": vocabulary}, kind)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "embed" not in name and "shared" not in name:
            weight.data *= gain
    return model.train()


def prepared(folder, file, **options):
    """The task, its model, the spec and the cached corpus, as a worker has them."""
    recipe = TaskConfig("seq2seq", options)
    task = recipe.create()
    vocabulary = task.build_vocabulary([file], None)
    with Cache(folder / "cache", 10**12) as cache:
        (corpus,), _ = ingest([[file]], ReaderFactory(recipe, vocabulary, None), cache, 1)
    corpus = replace(corpus, vocabulary=vocabulary)
    spec = task.describe(corpus)
    return task, task.build(spec).train(), spec, corpus


class ByPairs(Seq2Seq):
    """Every pair has the size 2, so that a batch can be cut into given numbers of pairs."""

    def build_data_format(self):
        return replace(super().build_data_format(), limits=(1, 1))


class SmallLstm(Seq2Seq):
    def __init__(self):
        super().__init__("lstm", dropout=0.1, max_target_length=16)

    def describe(self, train):
        return super().describe(train) | {"preset": PRESETS["lstm"] | {"width": 32}}


CUTS = {
    "whole": {},
    "8x1": {"batch.micro": 2},
    "2x4": {"batch.micro": 8},
    "2 workers": {"parallel.workers": 2},
}
ONE_STEP = {"optim.name": "sgd", "optim.lr": 1, "optim.clip_norm": 0, "model.dropout": 0}
ONE_STEP |= {"train.steps": 1, "batch.size": 16, "parallel.workers": 1}
ONE_STEP |= {"options.eval_target_length": 4}


def uneven_pairs():
    repeats = zip([1, 1, 20, 2, 9, 1, 3, 1], pairs(8, 0), strict=True)
    return [{side: " ".join([pair[side]] * n) for side in pair} for n, pair in repeats]


def moved(run, source):
    """How far the weights are from those of `source`. After `ONE_STEP`, that is the gradient."""
    first = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).named_parameters()
    after = Store(run / "checkpoints").load(1, "model")
    return torch.cat([(after[f"network.{name}"] - one.data).flatten() for name, one in first])


class Faulty(Seq2Seq):
    """A row's id names its fault. The arguments after `model` are those of `faulty.Faulty`."""

    def __init__(
        self,
        model: str = "tiny",
        event: str = "",
        at: int = 0,
        marker: str = "",
        megabytes: int = 0,
        fatal_size: int = 0,
    ):
        super().__init__(model, max_target_length=16, beam=1)
        self._memory = faulty.Faulty(megabytes=megabytes, fatal_size=fatal_size)
        self._event, self._at, self._marker, self._passes = event, at, Path(marker), 0
        self._counting = self._first_pass = False

    def before_step(self, model, moment):
        self._counting, self._first_pass = moment.steps > 0, True
        return super().before_step(model, moment)

    def collate(self, model, rows):
        names = " ".join(filter(None, rows["_id"].to_pylist()))
        batch = super().collate(model, rows)
        if model.training:
            self._memory.allocate(len(rows), "huge" in names)
        return batch._replace(references=names) if model.training else batch

    def loss(self, model, batch):
        factor = self._happen(model.network) if model.training else 1
        total, weight = super().loss(model, batch)
        if "gradient" in batch.references:
            total = total + (total - total.detach()).abs().sqrt()
        if "loss" in batch.references or ("shy" in batch.references and len(batch.source.ids) > 1):
            factor = math.nan
        return total * (1e4 if "spike" in batch.references else factor), weight

    def _happen(self, network):
        """Plant the event in a step's first real pass: the guard undoes what its tests change."""
        if not all(one.training for one in network.modules() if isinstance(one, torch.nn.Dropout)):
            return 1
        self._passes += self._counting
        due, self._first_pass = self._first_pass and 0 < self._at <= self._passes, False
        if not due or not faulty.on_last_rank() or self._marker.exists():
            return 1
        self._marker.touch()
        if self._event == "nan-weights":
            network.get_input_embeddings().weight.data[2, 0] = math.nan
        if self._event == "large-weights":
            network.get_output_embeddings().weight.data *= 30
        return math.nan if self._event == "transient" else 1
