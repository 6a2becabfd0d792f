"""Synthetic recordings, small speech models, and the speech task with faults."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import av
import numpy as np
import soundfile
import torch

from surefoot.data.cache import Cache
from surefoot.data.ingest import ingest
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.registry import ReaderFactory, TaskConfig
from surefoot.tasks.speech import demo_data
from surefoot.tasks.speech.collate import Batch, Padded, pad
from surefoot.tasks.speech.models.presets import PRESETS
from surefoot.tasks.speech.task import Speech
from tests.support.tasks import faulty

VOCABULARY = {"kind": "characters", "tokens": ["<blk>", "▁", *"ensotw"], "blank": 0}


def rows(folder, count, seed):
    made = []
    for number, (samples, text) in enumerate(demo_data.utterances(count, seed)):
        soundfile.write(path := folder / f"{seed}-{number}.wav", samples, demo_data.RATE)
        made.append({"id": path.stem, "audio": str(path), "text": text})
    return made


def hiss(path, frames, text):
    """A row whose audio is just long enough for that many of Zipformer's output frames."""
    samples = np.random.default_rng(frames).normal(0, 0.1, 160 * (4 * frames + 5))
    soundfile.write(path, samples, demo_data.RATE)
    return {"id": path.stem, "audio": str(path), "text": text}


def encode(path, parts, rate, codec, **options):
    """Write a file with FFmpeg. Each part is its first sample's number and [channels, samples]."""
    layout = "mono" if len(parts[0][1]) == 1 else "stereo"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        for start, samples in parts:
            for at in range(0, samples.shape[1], 1600):
                values = np.ascontiguousarray(samples[:, at : at + 1600], np.float32)
                frame = av.AudioFrame.from_ndarray(values, "fltp", layout)
                frame.rate, frame.pts = rate, start + at
                container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def cached(folder, manifest, scoring=False, **options):
    """The corpus of a manifest, or of a folder of them, in `VOCABULARY`."""
    reading = ReaderFactory(TaskConfig("speech", options), VOCABULARY, None, scoring)
    with Cache(folder / "cache", 10**9) as cache:
        (corpus,), _ = ingest([reading().find_files([str(manifest)])], [reading], cache, 1)
    return replace(corpus, vocabulary=VOCABULARY)


def model(preset="tiny", tokens=12, dropout=None, **options):
    """The task and a seeded model of it."""
    torch.manual_seed(0)
    vocabulary = {"kind": "words", "tokens": [*map(str, range(tokens))], "blank": 0}
    spec = {"shape": asdict(PRESETS[preset]), "dropout": dropout, "vocabulary": vocabulary}
    task = Speech(preset, **options)
    return task, task.build(spec)


# As in the published sizes, the stacks differ in width and one has the full frame rate.
SHAPE = replace(PRESETS["tiny"], layers=[1, 1], width=[32, 24], unmasked=[24, 24])
SHAPE = replace(SHAPE, downsampling=[4, 1])


def zipformer(folder, shape=SHAPE, kind="characters", **options):
    """Save a random model that says something else for each utterance."""
    torch.manual_seed(0)
    tokens = ["<blk>", *"▁" * (kind != "words"), *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {"kind": kind, "tokens": tokens, "blank": 0}
    spec = {"shape": asdict(shape), "dropout": None, "vocabulary": vocabulary}
    recipe = TaskConfig("speech", options)
    model = recipe.create().build(spec)
    for name, weight in model.named_parameters():  # they start too small to matter
        weight.data *= 10 if name.endswith(("positions.weight", "project.weight")) else 1
        weight.data *= name != "ctc.output.bias"  # or it would emit only blanks
    SavedModel(folder, recipe, spec).write(model, None)
    return folder


def batch(lengths=(131, 90, 47), tokens=12):
    random = np.random.default_rng(0)
    inputs = [random.normal(0, 3, (n, 80)).astype(np.float32) for n in lengths]
    targets = [random.integers(1, tokens, n // 20) for n in lengths]
    return Batch(pad(inputs), pad(targets, spare=1), [""] * len(lengths))


def alone(whole, number):
    inputs, targets = (
        Padded(values[number, None, : lengths[number] + spare], lengths[number, None])
        for spare, (values, lengths) in enumerate(whole[:2])
    )
    return Batch(inputs, targets, [""])


def gradient(module):
    return torch.cat([p.grad.flatten().cpu() for p in module.parameters() if p.grad is not None])


def wav2vec2(folder):
    """A small model in the layout of facebook/wav2vec2-base-960h."""
    import transformers

    torch.manual_seed(0)
    tokens = ["<pad>", "<unk>", "|", *sorted(set("".join(demo_data.WORDS).upper()))]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "conv_dim": [8] * 7}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokens), num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    return folder


def whisper(folder):
    """A small multilingual model in the layout of openai/whisper-tiny, with a token per byte."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    markers = (
        "endoftext",
        "startoftranscript",
        "en",
        "de",
        "translate",
        "transcribe",
        "notimestamps",
    )
    ids = {name: len(letters) + n for n, name in enumerate(markers)}
    tokenizer = transformers.WhisperTokenizer(
        vocab={token: n for n, token in enumerate([*letters, *(f"<|{one}|>" for one in markers)])},
        merges=[],
    )
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{n}|>" for n in markers[1:]]})
    tokenizer.save_pretrained(folder)
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    ends = {f"{name}_token_id": ids["endoftext"] for name in ("bos", "eos", "pad")}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"d_model": 32, "max_source_positions": 150, "max_target_positions": 48}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    config = transformers.WhisperConfig(vocab_size=len(tokenizer), init_std=0.3, **sizes, **ends)
    network = transformers.WhisperForConditionalGeneration(config)
    network.proj_out.weight.data[ids["endoftext"]].normal_(0, 0.3)  # as padding, it starts at 0
    network.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{one}|>": ids[one] for one in ("en", "de")},
        task_to_id={one: ids[one] for one in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=[letters.index('"'), letters.index("#")],
        begin_suppress_tokens=[ids["endoftext"]],
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]],
        max_length=48,
        **ends,
    )
    network.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=3).save_pretrained(folder)
    return folder


class Faulty(Speech):
    """A row's id names its fault. The arguments after `loss` are those of `faulty.Faulty`."""

    def __init__(
        self,
        loss: str = "ctc",
        event: str = "",
        at: int = 0,
        marker: str = "",
        megabytes: int = 0,
        fatal_size: int = 0,
    ):
        super().__init__(loss=loss, units="words", speeds=[1], spec_augment=0)
        self._memory = faulty.Faulty(megabytes=megabytes, fatal_size=fatal_size)
        self._event, self._at, self._marker, self._step = event, at, Path(marker), 0

    def build(self, spec):
        model = super().build(spec)
        if self._event == "loud":  # the norm after it hides this from all but half precision
            model.encoder.subsampling.project.register_forward_hook(lambda _, __, x: x * 2.0**20)
        return model

    def before_step(self, model, moment):
        self._step = moment.steps
        return super().before_step(model, moment)

    def collate(self, model, rows):
        names = " ".join(filter(None, rows["_id"].to_pylist()))
        if not model.training:
            return super().collate(model, rows)
        self._memory.allocate(len(rows), "huge" in names)
        return super().collate(model, rows)._replace(texts=names)

    def loss(self, model, batch):
        factor, names = self._happen(model), batch.texts
        total, weight, _ = super().loss(model, batch)
        if "gradient" in names:
            total = total + (total - total.detach()).abs().sqrt()
        if "loss" in names or ("shy" in names and len(batch.inputs.lengths) > 1):
            factor = math.nan
        return total * (1e4 if "spike" in names else factor), weight

    def _happen(self, model):
        if not self._event or self._step != self._at or not faulty.on_last_rank():
            return 1
        if self._marker.exists():
            return 1
        self._marker.touch()
        if self._event == "nan-weights":
            model.encoder.subsampling.project.weight.data[0, 0] = math.nan
        if self._event == "large-weights":
            model.ctc.output.weight.data *= -30  # times 30 would only make it surer
        return math.nan if self._event == "transient" else 1
