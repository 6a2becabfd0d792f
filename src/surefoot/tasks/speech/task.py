"""The speech task. Models are imported late, so that the supervisor needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pyarrow as pa
from pydantic import Field

from surefoot.data.corpus import Corpus
from surefoot.data.formats.text import UnreadableFile
from surefoot.errors import InputError
from surefoot.events import Event
from surefoot.protocols import Example, Loss
from surefoot.tasks import huggingface
from surefoot.tasks.base import SHERPA, Progress, Spec, Task
from surefoot.tasks.mixins import (
    HasVocabulary,
    ImportedWeights,
    ImportsWeights,
    ListsErrors,
    RanksRows,
    Streams,
)
from surefoot.tasks.speech import metrics, notices
from surefoot.tasks.speech.audio.clip import Clip
from surefoot.tasks.speech.data_format import SpeechFormat
from surefoot.tasks.speech.features.augment import NoiseSource
from surefoot.tasks.speech.manifests import Manifests
from surefoot.tasks.speech.models import presets
from surefoot.tasks.speech.models.factory import Factory
from surefoot.tasks.speech.search.options import Decoding
from surefoot.tasks.speech.text import choose_units, units
from surefoot.tasks.speech.text.alignment import Alignment
from surefoot.tasks.speech.whisper import fitting
from surefoot.tasks.speech.whisper import units as whisper

if TYPE_CHECKING:
    from torch import Tensor

    from surefoot.tasks.speech.collate import Batch, Collator
    from surefoot.tasks.speech.models.recognizer import EncoderOutput, Recognizer
    from surefoot.tasks.speech.streaming import Stream

AtLeastZero = Annotated[float, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Bonus = Annotated[float, Field(ge=-50, le=50)]
Speeds = Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1)]

_BATCH_SECONDS = 600  # what the encoder's schedules count as one batch
_BATCHES_IN_A_BUDGET = 200_000
_WARMUP_STEPS, _WARMUP_FRACTION = 2000, 0.1


class Speech(Task, HasVocabulary, ImportsWeights, ListsErrors, RanksRows, Streams):
    """Speech recognition with CTC, a transducer or Whisper. docs/settings.md has the arguments."""

    unit = "seconds"
    padded = uses_epoch_seed = lower_is_better = True
    units_to_score = 60
    may_change_on_resume: tuple[str, ...] = (
        "dropout",
        "speeds",
        "spec_augment",
        "noise_probability",
        "noise_snr",
    )
    only_for_predict = "timestamps", "lm", "lm_weight", "word_bonus", "hotwords", "hotword_score"

    def __init__(
        self,
        model: str = "tiny",
        dropout: float | None = None,
        loss: Literal["ctc", "transducer", "both"] = "ctc",
        ctc_weight: AtLeastZero = 0.2,
        prune_range: Annotated[int, Field(ge=2)] = 5,
        units: str | None = None,
        vocab_size: Annotated[int, Field(ge=8)] | None = None,
        min_duration: AtLeastZero = 0.0,
        max_duration: Annotated[float, Field(gt=0)] | None = None,
        speeds: Speeds | None = None,
        spec_augment: AtLeastZero = 1.0,
        noise: str | list[str] | None = None,
        noise_probability: Annotated[float, Field(ge=0, le=1)] = 0.5,
        noise_snr: tuple[float, float] = (10, 20),
        audio_root: str | None = None,
        features: bool = True,
        run_commands: bool = False,
        head: Literal["ctc", "transducer"] | None = None,
        beam: Positive | None = None,
        metric: Literal["wer", "cer", "loss"] = "wer",
        stored_audio_root: str | None = None,
        timestamps: bool = False,
        cr_ctc: AtLeastZero = 0.0,
        chunk_ms: Positive | None = None,
        left_context_ms: Positive | None = None,
        max_symbols_per_frame: Positive | None = None,
        lm: str | None = None,
        lm_weight: Annotated[float, Field(ge=0, le=10)] = 0.5,
        word_bonus: Bonus = 1.5,
        hotwords: str | list[str] | None = None,
        hotword_score: Bonus = 1.5,
        language: str | None = None,
        task: Literal["transcribe", "translate"] | None = None,
    ) -> None:
        self._model, self._dropout, self._shape = model, dropout, presets.PRESETS.get(model)
        if loss != "ctc" and not self._shape:
            raise InputError(f"options.loss is {loss}, which needs a preset. Unset it.")
        if head and loss not in (head, "both"):
            raise InputError(f"options.head is {head}, and the model has only {loss}. Unset it.")
        if cr_ctc and (loss == "transducer" or not self._shape):
            raise InputError("options.cr_ctc needs a preset with a CTC head. Unset it.")
        heads = loss != "transducer", None if loss == "ctc" else prune_range
        self._alignment = Alignment(*heads, monotonic=bool(self._shape and self._shape.monotonic))
        self._ctc_weight, self._units, self._vocab_size = ctc_weight, units, vocab_size
        self._durations, self._run_commands = (min_duration, max_duration), run_commands
        self._manifests = Manifests(
            audio_root or stored_audio_root, features and bool(self._shape), not audio_root
        )
        self._speeds = speeds or [0.9, 1, 1.1]
        self._spec_augment, self._cr_ctc = spec_augment, cr_ctc
        prompt = whisper.Prompt(language, task)
        self._factory = Factory(
            self._alignment, spec_augment > 0, prompt, chunk_ms, left_context_ms
        )
        patterns = (noise,) if isinstance(noise, str) else tuple(noise or ())
        noise_manifests = Manifests(audio_root, features=False)
        self._noises = NoiseSource(
            patterns, noise_manifests, run_commands, noise_snr, noise_probability
        )
        self._decoding = Decoding(
            head or ("ctc" if loss == "ctc" else "transducer"),
            *(beam, max_symbols_per_frame, lm, lm_weight, word_bonus),
            hotwords if isinstance(hotwords, str) else tuple(hotwords or ()),
            hotword_score,
        )
        self.metric, self._timestamps = metric, timestamps
        if metric != "loss":  # otherwise new scores could not be compared with the best model's
            self.may_change_on_resume += ("ctc_weight",)

    def build_data_format(self) -> SpeechFormat:
        reading = self._durations, self._run_commands, self._factory.prompt
        return SpeechFormat(self._manifests, self._alignment, *reading)

    def build_vocabulary(self, train: list[Path], earlier: Spec | None) -> Spec:
        def texts() -> Iterator[str]:
            return filter(None, (text for path in train for text in self._texts(path)))

        return choose_units.choose(self._model, self._units, self._vocab_size, earlier, texts)

    def check_test_set(self, spec: Spec, data: Corpus) -> list[Event]:
        return notices.about_test_set(data, self._alignment.for_vocabulary(spec["vocabulary"]))

    def check(self, record: dict[str, Any]) -> Example:
        raise TypeError("An utterance needs the run's units, so `SpeechFormat.check` checks it.")

    def defaults(self, train: Corpus) -> dict[str, Any]:
        cheap = {"train.eval_examples": min(2000, max(200, train.examples // 20))}
        if about := (train.vocabulary or {}).get(whisper.KEY):
            return cheap | fitting.defaults(about["width"], train)
        return cheap | presets.defaults(self._model, train.units)

    def units_per_worker(self) -> float | None:
        return (10 if self._cr_ctc else 20) if self._shape else None

    def describe(self, train: Corpus) -> Spec:
        shape = self._shape and asdict(self._shape)
        return {"shape": shape, "dropout": self._dropout, "vocabulary": train.vocabulary}

    def describe_pretrained(self, name: str) -> Spec | None:
        acoustic = choose_units.is_acoustic(huggingface.config_of(name, presets.MODEL_HINT))
        vocabulary = choose_units.of_pretrained(name) if acoustic else None
        return vocabulary and {"shape": None, "dropout": None, "vocabulary": vocabulary}

    def extend(self, earlier: Spec, spec: Spec) -> Spec:
        """The model keeps its sizes, but a streaming preset makes it stream."""
        shape = spec["shape"] and earlier.get("shape")
        if shape and spec["shape"]["causal"]:
            shape = asdict(presets.Shape(**shape).streaming())
        kept = {key: earlier[key] for key in earlier.keys() & {fitting.ALLOWED}}
        return spec | kept | {"shape": shape, "trained": True}

    def import_weights(
        self, weights: Mapping[str, Tensor], path: Path, spec: Spec | None
    ) -> ImportedWeights | None:
        from surefoot.tasks.speech.models import from_icefall

        file = None if self._units in units.KINDS else self._units
        return from_icefall.import_weights(weights, path, spec, file) if self._shape else None

    def build(self, spec: Spec) -> Recognizer:
        return self._factory.create(spec, self._model, not spec["vocabulary"].get("pretrained"))

    def load(self, spec: Spec, folder: Path) -> Any:
        from surefoot.tasks.speech.onnx.adapter import ExportedRecognizer

        if SHERPA in spec:
            raise InputError(f"{folder} runs in sherpa-onnx. Name the run that it came from.")
        if self._decoding.is_biased and whisper.KEY in spec["vocabulary"]:
            raise InputError("Whisper takes no options.lm or options.hotwords. Unset them.")
        model: Any
        if "onnx" in spec:
            self._factory.refuse_foreign_options(spec)
            model = ExportedRecognizer(spec, folder)
        elif spec["shape"]:
            model = super().load(spec, folder)
        else:
            model = self._factory.create(spec, str(folder), False)
        self._decoding.bias(model.units)  # so that a bad file is not blamed on an utterance
        return model

    def save(self, model: Any, folder: Path) -> None:
        if self._shape:
            super().save(model, folder)
        else:
            model.save(folder)

    def prepare_model(
        self, model: Recognizer, spec: Spec, train: Corpus, dtype: str
    ) -> tuple[Spec, list[Event]]:
        """Refuse a resume with other noise audio, and return notices about the data."""
        if whisper.KEY in spec["vocabulary"]:
            spec = fitting.fit(model, spec, train)
        if self._noises.patterns:
            spec = {"noise": (digest := self._noises.digest())} | spec
            if spec["noise"] != digest:
                raise InputError(
                    "Cannot resume: the audio of options.noise is not what the run began with. "
                    "Undo the change, start over with --fresh, or keep the weights by using "
                    "--init-from with a new --out."
                )
        found = notices.about_corpus(train, model.alignment, self._speeds)
        return spec, found + notices.about_noise(self._noises)

    def before_step(self, model: Recognizer, moment: Progress) -> dict[str, float]:
        """Advance the published schedules, faster if the budget is too short for them."""
        model.batch_count = max(
            moment.units / _BATCH_SECONDS, moment.progress * _BATCHES_IN_A_BUDGET
        )
        model.warmup_fraction = max(
            moment.steps / _WARMUP_STEPS, moment.progress / _WARMUP_FRACTION
        )
        return {}

    def module_statistics(self, model: Recognizer) -> dict[str, dict[str, float]]:
        from surefoot.tasks.speech.zipformer import regularizers

        return regularizers.statistics(model)

    def collate(self, model: Recognizer, rows: pa.Table) -> Batch:
        collator = self._collator(model)
        return collator.batch(rows, True) if model.training else collator.for_scoring(rows)

    def loss(self, model: Recognizer, batch: Batch) -> Loss:
        return self._loss(model, model(batch.inputs), batch)

    def row_losses(self, model: Recognizer, batch: Batch) -> list[float]:
        """Return each utterance's loss per token, or NaN if it is too long to have one."""
        losses = []
        if batch.texts:
            encoded, (tokens, lengths) = model(batch.inputs), batch.targets
            for n, length in enumerate(lengths):
                one, alone = slice(n, n + 1), model.row(encoded, n)
                targets = batch.targets._replace(
                    values=tokens[one, : length + 1], lengths=lengths[one]
                )
                loss = self._loss(model, alone, batch._replace(targets=targets))
                losses.append(float(loss.total) / int(length))
        losses += [math.nan] * len(batch.without_loss)
        return [losses[n] for n in batch.order]

    def count(self, model: Recognizer, batch: Batch) -> Mapping[str, float]:
        return self.count_with_outputs(model, batch)[0]

    def count_with_outputs(
        self, model: Recognizer, batch: Batch
    ) -> tuple[Mapping[str, float], list[str]]:
        from surefoot.tasks.speech.transcribe import decode_texts, transcribe

        counts, outputs = {"loss": 0.0, "weight": 0.0}, []
        if batch.texts:
            total, weight, parts = self._loss(model, encoded := model(batch.inputs), batch)
            counts = {"loss": float(total), "weight": float(weight)}
            counts |= {f"{name}_loss": float(part) for name, part in parts.items()}
            if not math.isfinite(counts["loss"]):
                return counts, []
            outputs = decode_texts(model, encoded, self._decoding)
        clips = [Clip.unpack(clip) for clip, _ in batch.without_loss]
        try:
            found = transcribe(model, self._collator(model), clips, self._decoding)
            outputs += [one.text for one in found]
        except FloatingPointError:
            return counts | {"output": math.nan}, []
        references = [*batch.texts, *(text for _, text in batch.without_loss)]
        errors, outputs = metrics.compared(outputs, references, model.units)
        return counts | errors, [outputs[n] for n in batch.order]

    def count_missed(self, row: Mapping[str, Any]) -> Mapping[str, float]:
        return metrics.missed(row)

    def describe_error(self, row: Mapping[str, Any], output: str | None) -> dict[str, Any] | None:
        audio = {"audio": Clip.unpack(row["clip"]).source} if "clip" in row else {}
        return (found := metrics.error(row, output or "")) and audio | found

    def scores(self, counts: Mapping[str, float]) -> dict[str, Any]:
        parts = {n: part / counts["weight"] for n, part in counts.items() if n.endswith("_loss")}
        return metrics.scores(counts) | parts

    def predict(self, model: Recognizer, inputs: list[Any]) -> list[dict[str, Any]]:
        from surefoot.tasks.speech.transcribe import transcribe

        clips = [
            one["clip"]
            if isinstance(one, dict) and isinstance(one.get("clip"), tuple)
            else self._manifests.clip_of(one, Path())
            for one in inputs
        ]
        found = transcribe(model, self._collator(model), clips, self._decoding, self._timestamps)
        return [
            {"audio": clip.source, "text": text} | ({"words": words} if self._timestamps else {})
            for clip, (text, words) in zip(clips, found, strict=True)
        ]

    def create_stream(
        self,
        model: Recognizer,
        sample_rate: int,
        running: Callable[[], AbstractContextManager[None]],
    ) -> Stream:
        from surefoot.tasks.speech.streaming import Stream, Transcriber

        if not model.chunks:
            raise InputError(
                "This model needs whole utterances. Use predict, or train one that streams, as "
                "with --model tiny-streaming."
            )
        transcriber = Transcriber(model, self._decoding, self._timestamps)
        return Stream(transcriber, sample_rate, self._timestamps, running)

    def samples(self, model: Recognizer, rows: pa.Table) -> list[dict[str, str]]:
        from surefoot.tasks.speech.transcribe import transcribe

        clips = [Clip.unpack(clip) for clip in rows["clip"].to_pylist()]
        texts = transcribe(model, self._collator(model), clips, self._decoding)
        return [
            {"input": clip.source, "expected": expected, "predicted": text}
            for clip, expected, (text, _) in zip(
                clips, rows["text"].to_pylist(), texts, strict=True
            )
        ]

    def embeddings(
        self, model: Recognizer, train: Corpus, most: int
    ) -> tuple[list[str], Tensor] | None:
        """Return the rows of the last weight matrix that has one for each unit."""
        tokens = model.units.tokens
        tables = [p for p in model.parameters() if p.dim() == 2 and len(p) == len(tokens)]
        return (tokens[:most], tables[-1][:most]) if tables else None

    def _texts(self, path: Path) -> Iterator[str]:
        """Yield a manifest's transcripts, without opening its audio."""
        try:
            yield from map(units.tidy, self._manifests.transcripts(path))
        except UnreadableFile:  # reading it into the cache reports this, with all other faults
            return

    def _collator(self, model: Recognizer) -> Collator:
        from surefoot.tasks.speech.collate import Collator

        return Collator(
            model.alignment,
            model.units,
            model.shape,
            model.centred,
            model.chunks.size if model.chunks else None,
            self._run_commands,
            self._speeds,
            self._noises,
            self._spec_augment,
            views=2 if self._cr_ctc else 1,
            may_join=self._dropout != 0,
        )

    def _loss(self, model: Recognizer, encoded: EncoderOutput, batch: Batch) -> Loss:
        from surefoot.tasks.speech.models.recognizer import objective

        parts = model.losses(encoded, batch)
        warmup_fraction = min(1, model.warmup_fraction) if model.training else 1
        total = objective(parts, encoded, warmup_fraction, self._ctc_weight, self._cr_ctc)
        return Loss(total, model.loss_weight(encoded, batch), parts if len(parts) > 1 else {})
