"""The seq2seq task. Models are imported late, so that the supervisor needs no torch."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import pyarrow as pa
from pydantic import Field

from surefoot.data.corpus import Corpus
from surefoot.errors import InputError
from surefoot.events import Event, notice
from surefoot.protocols import Example
from surefoot.tasks import huggingface
from surefoot.tasks.base import INT8, Progress, Spec, Task
from surefoot.tasks.mixins import HasVocabulary, ImportsWeights, ListsErrors, RanksRows
from surefoot.tasks.model_folder import METADATA_FILE, read_metadata
from surefoot.tasks.seq2seq import metrics, presets, vocabularies
from surefoot.tasks.seq2seq.data_format import PairFormat
from surefoot.tasks.seq2seq.decoding.options import Decoding, Sampling
from surefoot.tasks.seq2seq.pairs import Sides

if TYPE_CHECKING:
    from torch import Tensor, nn

    from surefoot.tasks.seq2seq.passes import Padded
    from surefoot.tasks.seq2seq.translator import Translator
    from surefoot.tasks.vocab.remap import VocabularyRemap

Length = Annotated[int, Field(ge=4)]
Fraction = Annotated[float, Field(ge=0, le=1)]
_FACTORS, _NEW_TOKENS = "fp16_factors", "new_tokens"


class Batch(NamedTuple):
    source: Padded
    target: Padded
    tokens: int
    references: list[list[str]]


class Seq2Seq(Task, HasVocabulary, ImportsWeights, ListsErrors, RanksRows):
    """Translation and summarisation. docs/seq2seq.md explains the arguments."""

    unit = "tokens"
    padded = True
    units_to_score = 2048
    may_change_on_resume: tuple[str, ...] = (
        "dropout",
        "label_smoothing",
        "sampling",
        "sampling_schedule",
        "checkpoint_activations",
    )
    only_for_predict = "n_best", "sampling_topk", "sampling_temperature", "sampling_seed", "score"

    def __init__(
        self,
        model: str = "tiny",
        dropout: float | None = None,
        source: str = "source",
        target: str = "target",
        prefix: str | None = None,
        vocab: str | list[str] | None = None,
        max_source_length: Length = 512,
        max_target_length: Length = 256,
        eval_source_length: Length | None = None,
        eval_target_length: Length | None = None,
        label_smoothing: Fraction | None = None,
        sampling: Fraction = 0.0,
        sampling_schedule: Literal["constant", "linear", "sigmoid"] = "linear",
        checkpoint_activations: bool = False,
        beam: Annotated[int, Field(ge=1)] | None = None,
        metric: Literal["loss", "bleu", "chrf", "rouge1", "rouge2", "rougeL"] = "loss",
        bleu_tokenizer: Literal["auto", "13a", "intl", "zh", "char", "none"] = "auto",
        source_language: str | None = None,
        target_language: str | None = None,
        long_pairs: Literal["truncate", "drop"] = "truncate",
        n_best: Annotated[int, Field(ge=1)] | None = None,
        sampling_topk: Annotated[int, Field(ge=0)] | None = None,
        sampling_temperature: Annotated[float, Field(gt=0)] | None = None,
        sampling_seed: Annotated[int, Field(ge=0)] = 0,
        score: bool = False,
    ) -> None:
        if source == target:
            raise InputError(f"options.source and options.target are both {source}. Name two.")
        self._model, self._dropout, self._preset = model, dropout, presets.PRESETS.get(model)
        self._sides, self._prefix = Sides(source, target), prefix
        self._languages = source_language, target_language
        self._vocab = [vocab] if isinstance(vocab, str) else vocab or []
        self._limits = max_source_length, max_target_length
        self._eval_limits = (
            eval_source_length or max_source_length,
            eval_target_length or max_target_length,
        )
        self._smoothing = 0.1 * bool(self._preset) if label_smoothing is None else label_smoothing
        self._sampling, self._sampling_schedule = sampling, sampling_schedule
        self._checkpoint_activations = checkpoint_activations
        self._bleu_tokenizer, self._decodes = bleu_tokenizer, True
        self._drops_long_pairs, self._scores_pairs = long_pairs == "drop", score
        self._decoding = Decoding(self._eval_limits[1], beam)
        samples = sampling_topk is not None or sampling_temperature is not None
        draws = Sampling(sampling_topk or 0, sampling_temperature or 1, sampling_seed)
        self._predicting = self._decoding._replace(
            n_best=n_best, sampling=draws if samples else None
        )
        if sampling_seed and not samples:
            raise InputError("options.sampling_seed needs options.sampling_topk, such as 10.")
        if score and (n_best or samples):
            raise InputError(
                "options.score scores given pairs. It takes no n-best list or sampling."
            )
        if n_best and beam and n_best > beam and not samples:
            raise InputError(f"A beam of {beam} cannot give the {n_best} best. Raise the beam.")
        self.metric = metric
        if metric == "loss":  # otherwise new scores could not be compared with the best model's
            self.may_change_on_resume += ("beam", "bleu_tokenizer")

    def build_data_format(self) -> PairFormat:
        longest = max(*self._limits, *self._eval_limits)
        return PairFormat(
            self._sides,
            self.check,
            self._prefix,
            self._languages,
            self._limits,
            longest,
            self._drops_long_pairs,
            self._scores_pairs,
        )

    def build_vocabulary(self, train: list[Path], earlier: Spec | None) -> Spec:
        paths = [Path(os.path.expanduser(name)) for name in self._vocab]
        chosen = vocabularies.choose(self._model, paths, earlier, lambda: self._sides.texts(train))
        data_format = self.build_data_format()
        if wanted := data_format.languages_for(chosen):
            chosen = chosen | {"languages": [name for name, _ in wanted]}
        return chosen | {"prefix": data_format.prefix_for(chosen)}

    def check(self, record: dict[str, Any]) -> Example:
        return self._sides.check(record)

    def defaults(self, train: Corpus) -> dict[str, Any]:
        cheap = {"train.eval_examples": min(5000, max(200, train.examples // 20))}
        if self._preset:
            return cheap | presets.scratch_defaults(self._model, train.units)
        model_type = (train.vocabulary or {}).get("model_type")
        return cheap | presets.fine_tuning_defaults(model_type, train.units)

    def units_per_worker(self) -> float | None:
        return 512 if self._model == "tiny" else None

    def describe(self, train: Corpus) -> Spec:
        return {"preset": self._preset, "dropout": self._dropout, "vocabulary": train.vocabulary}

    def extend(self, earlier: Spec, spec: Spec) -> Spec:
        before, now = (one.get("preset") or {} for one in (earlier, spec))
        is_same = all(before.get(key) == now.get(key) for key in ("width", "heads"))
        kept = {_NEW_TOKENS, "preset"} if is_same else {_NEW_TOKENS}  # its depth may be retuned
        return spec | {key: earlier[key] for key in earlier.keys() & kept}

    def describe_pretrained(self, name: str) -> Spec | None:
        config = huggingface.config_of(name, presets.MODEL_HINT)
        if "conv_kernel" in config or "num_mel_bins" in config:  # it is for speech
            return None
        return {"preset": None, "dropout": None, "vocabulary": vocabularies.of_pretrained(name)}

    def build(self, spec: Spec) -> Translator:
        from surefoot.tasks.seq2seq import factory

        return self._with_prefix_and_languages(factory.build(spec, self._model), spec)

    def load(self, spec: Spec, folder: Path) -> Translator:
        from surefoot.tasks.seq2seq import factory
        from surefoot.tasks.seq2seq.decoding.int8 import Int8Search

        model = factory.load(spec, str(folder))
        model.engine = Int8Search(folder, model.tokenizer) if INT8 in spec else None
        return self._with_prefix_and_languages(model, spec)

    def save(self, model: Translator, folder: Path) -> None:
        from surefoot.tasks.seq2seq import hf_models

        decoding = model.network.generation_config
        if not (decoding.max_length or decoding.max_new_tokens):  # or stock `generate` stops at 20
            decoding.max_new_tokens = model.longest_output(self._eval_limits[1])
        hf_models.save(model.network, model.tokenizer, folder)

    def change_vocabulary(
        self, model: Translator, spec: Spec, file: Path, mode: str
    ) -> VocabularyRemap:
        from surefoot.tasks.seq2seq import factory

        return factory.change_vocabulary(model, spec, file, mode)

    def trained_in_full(self, model: Translator, spec: Spec) -> list[nn.Module]:
        """Return the embeddings and the output layer, if they have rows that are yet to learn."""
        from surefoot.tasks.seq2seq import hf_models

        base = Path(model.network.name_or_path)
        of_base = read_metadata(base)["spec"] if (base / METADATA_FILE).is_file() else {}
        has_new_tokens = spec.get(_NEW_TOKENS) or of_base.get(_NEW_TOKENS)
        return [*hf_models.token_modules(model.network)] if has_new_tokens else []

    def prepare_model(
        self, model: Translator, spec: Spec, train: Corpus, dtype: str
    ) -> tuple[Spec, list[Event]]:
        """Set the languages, initialise new tokens, and scale a T5 to stay in fp16's range."""
        from surefoot.tasks.seq2seq import factory, hf_models

        events = []
        model.use_languages()
        if deferred := spec.get(_NEW_TOKENS):
            model.new_tokens = factory.tokens_in_corpus(model, deferred, train)
            hf_models.initialize_rows(model.network, model.tokenizer, model.new_tokens)
            spec = spec | {
                _NEW_TOKENS: {t: deferred[t] for t in deferred if t not in model.new_tokens}
            }
        if _FACTORS not in spec:  # in any precision, so that the model can be used in fp16 later
            spec = spec | {_FACTORS: factory.calibrate(model, train, self._limits)}
            events = factory.data_notices(model, train, self._limits)
        model.scale(spec[_FACTORS])
        model.in_half = dtype != "fp32"
        if self._checkpoint_activations:
            hf_models.checkpoint_activations(model.network)
        if dtype == "fp16" and (factors := spec[_FACTORS]):
            message = (
                f"To stay in fp16's range, {len(factors)} projections work at a smaller scale, "
                f"down to 1/{1 / min(factors.values()):,.0f}. That changes no weight or result."
            )
            events.append(notice("rescaled", message, factors=factors))
        return spec, events

    def before_step(self, model: Translator, moment: Progress) -> dict[str, float]:
        """Set the probability of scheduled sampling."""
        if model.new_tokens:  # again, since a resume loads its checkpoint after `prepare_model`
            from surefoot.tasks.seq2seq import hf_models

            hf_models.initialize_rows(model.network, model.tokenizer, model.new_tokens)
            model.new_tokens = {}
        if not self._sampling:
            return {}
        progress = moment.progress
        fractions = {"linear": progress, "sigmoid": 1 / (1 + math.exp(6 - 12 * progress))}
        model.sampling = self._sampling * fractions.get(self._sampling_schedule, 1)
        return {"sampling_probability": model.sampling}

    def collate(self, model: Translator, rows: pa.Table) -> Batch:
        limits = self._limits if model.training else self._eval_limits
        source = model.pad(rows["source"].to_pylist(), limits[0])
        target = model.pad(rows["target"].to_pylist(), limits[1])
        references = [] if model.training else rows["references"].to_pylist()
        return Batch(source, target, int(target.real.sum()), references)

    def loss(self, model: Translator, batch: Batch) -> tuple[Tensor, int]:
        smoothing = self._smoothing if model.training else 0
        return model.loss(batch.source, batch.target, smoothing), batch.tokens

    def row_losses(self, model: Translator, batch: Batch) -> list[float]:
        return model.row_losses(batch.source, batch.target)

    def during_training(self) -> Seq2Seq:
        """Skip decoding, unless `metric` needs it."""
        if self.metric != "loss":
            return self
        quick = copy.copy(self)
        quick._decodes = False
        return quick

    def count(self, model: Translator, batch: Batch) -> Mapping[str, float]:
        return self.count_with_outputs(model, batch)[0]

    def count_with_outputs(
        self, model: Translator, batch: Batch
    ) -> tuple[Mapping[str, float], list[tuple[str, str]]]:
        """Return each source with its output, since the cache has only a source's token ids."""
        from surefoot.tasks.seq2seq.decoding.outputs import decode

        counts = {
            **super().count(model, batch),
            "truncated_sources": batch.source.truncated,
            "truncated_targets": batch.target.truncated,
        }
        if not self._decodes or not math.isfinite(counts["loss"]):
            return counts, []
        try:
            outputs = [best for (best,) in decode(model, batch.source, self._decoding)]
        except FloatingPointError:
            return counts | {"logit": math.nan}, []
        texts = [output.text for output in outputs]
        counts["truncated_outputs"] = sum(output.truncated for output in outputs)
        counts |= metrics.counts(texts, batch.references, self._bleu_tokenizer)
        sources = model.tokenizer.batch_decode(batch.source.ids, skip_special_tokens=True)
        return counts, list(zip(sources, texts, strict=True))

    def count_missed(self, row: Mapping[str, Any]) -> Mapping[str, float]:
        if not self._decodes:
            return {}
        return metrics.counts([""], [list(row["references"])], self._bleu_tokenizer)

    def describe_error(
        self, row: Mapping[str, Any], output: tuple[str, str] | None
    ) -> dict[str, Any] | None:
        (source, text), references = output or (None, ""), list(row["references"])
        scores = metrics.sentence_scores(text, references, self._bleu_tokenizer)
        if text in references and scores["rougeL"] == 100:  # ROUGE gives 0 to a text with no word
            return None
        return {"input": source, "expected": references, "predicted": text, **scores}

    def scores(self, counts: Mapping[str, float]) -> dict[str, Any]:
        truncated = {
            key: int(value) for key, value in counts.items() if key.startswith("truncated_")
        }
        return (metrics.scores(counts, self._bleu_tokenizer) if self._decodes else {}) | truncated

    def predict(self, model: Translator, inputs: list[Any]) -> list[dict[str, Any]]:
        from surefoot.tasks.seq2seq import predictions

        if self._scores_pairs:
            return predictions.score(model, [*map(self._sides.pair_of, inputs)], self._eval_limits)
        sources = [one if isinstance(one, str) else self._sides.source_of(one) for one in inputs]
        return predictions.translate(model, sources, self._eval_limits[0], self._predicting)

    def samples(self, model: Translator, rows: pa.Table) -> list[dict[str, str]]:
        """Decode up to twice the reference length, since an untrained model may never stop."""
        from surefoot.tasks.seq2seq.decoding.outputs import decode
        from surefoot.utils.tensors import to_device

        batch = to_device(self.collate(model, rows), model.network.device)
        longest = min(self._eval_limits[1], 2 * batch.target.ids.shape[1])
        sources = model.tokenizer.batch_decode(batch.source.ids, skip_special_tokens=True)
        outputs = decode(model, batch.source, self._decoding._replace(longest=longest))
        return [
            {"input": source, "expected": references[0], "predicted": output.text}
            for source, references, (output,) in zip(
                sources, batch.references, outputs, strict=True
            )
        ]

    def embeddings(self, model: Translator, train: Corpus, most: int) -> tuple[list[str], Tensor]:
        return huggingface.embeddings(model.network.get_encoder(), model.tokenizer, most)

    def decoding(self, model: Translator, spec: Spec) -> tuple[int | None, tuple[int, int]]:
        """Give the model its prefix and languages. Return the beam and limits of `predict`."""
        self._with_prefix_and_languages(model, spec).use_languages()
        return self._decoding.beam, self._eval_limits

    def _with_prefix_and_languages(self, model: Translator, spec: Spec) -> Translator:
        data_format = self.build_data_format()
        model.prefix = data_format.prefix_for(spec["vocabulary"])
        model.languages = data_format.languages_for(spec["vocabulary"])
        return model
