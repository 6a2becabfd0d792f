"""Whisper's tokenizer, language and text normalisation. The vocabulary only points to them."""

import re
import unicodedata
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.errors import InputError, did_you_mean
from surefoot.tasks import huggingface
from surefoot.tasks.speech.models.presets import MODEL_HINT
from surefoot.tasks.speech.text.units import Units, Vocabulary, tidy
from surefoot.tasks.vocab import tokenizer

KEY = "whisper"
"""The key of the model's limits and languages in its vocabulary."""
_MARKER = re.compile(r"<\|.*\|>")  # of a language, a task or a time
_GENERATION_HINT = "Copy generation_config.json from the Whisper model that it was trained from."


def vocabulary_of(source: str, config: dict[str, Any]) -> Vocabulary:
    generation = huggingface.config_of(source, _GENERATION_HINT, "generation_config.json")
    if "no_timestamps_token_id" not in generation:
        raise InputError(f"{source} does not say how to prompt it. {_GENERATION_HINT}")
    about = {"positions": config["max_target_positions"], "frames": config["max_source_positions"]}
    about |= {"width": config["d_model"], "task": generation.get("task")}
    about["languages"] = sorted(name.strip("<|>") for name in generation.get("lang_to_id", ()))
    about["language"] = generation.get("language")
    if not generation.get("is_multilingual"):
        about |= {"languages": [], "language": "en"}
    checksums = huggingface.tokenizer_checksums(source)
    return {"kind": "pretrained", "source": source, "checksums": checksums, KEY: about}


class Prompt(NamedTuple):
    """What Whisper is told before it writes. With no language, it detects each utterance's."""

    language: str | None = None
    task: str | None = None

    def for_model(self, vocabulary: Vocabulary) -> "Prompt":
        """Return the prompt with the model's own defaults, and a language's code for its name."""
        about = vocabulary[KEY]
        language, task = self.language or about["language"], self.task or about["task"]
        if language and language not in (codes := about["languages"] or ["en"]):
            huggingface.library("Whisper")
            named = import_module("transformers.models.whisper.tokenization_whisper")
            given = language.lower().strip("<|>")
            if (language := named.TO_LANGUAGE_CODE.get(given, given)) not in codes:
                raise InputError(
                    f"options.language is {given}, which this Whisper does not have. "
                    + did_you_mean(given, codes)
                )
        if task == "translate" and not about["languages"]:
            raise InputError(
                "This Whisper has only English, and cannot translate. Unset options.task."
            )
        return Prompt(language, task or "transcribe")


class WhisperUnits(Units):
    def __init__(self, vocabulary: Vocabulary, folder: Path | None, prompt: Prompt) -> None:
        """`folder` is a model's, and has a copy of the tokenizer."""
        self.prompt = prompt.for_model(vocabulary)
        is_saved = folder and (folder / "surefoot.json").is_file()
        self.tokenizer = _tokenizer(vocabulary["source"], folder if is_saved else None)
        self.tokens = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        self._special = set(self.tokenizer.all_special_ids)
        writes_english = self.prompt.language == "en" or self.prompt.task == "translate"
        self.normalizer = "whisper-english" if writes_english else "whisper-basic"

    def tidy(self, text: str) -> str:
        return tidy(text)

    def normalized(self, text: str) -> str:
        return tidy(self._normalize(text))

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        """Whisper writes a space before its text. A marker in the text is only text."""
        backend = self.tokenizer.backend_tokenizer
        parts = backend.pre_tokenizer.pre_tokenize_str(f" {text}") if text else []
        return [token.id for part, _ in parts for token in backend.model.tokenize(part)], []

    def decode(self, ids: tuple[int, ...]) -> str:
        return tidy(self.tokenizer.decode(ids))

    def is_text(self, token: int) -> bool:
        return token not in self._special and not _MARKER.fullmatch(self.tokens[token])

    def starts_word(self, token: int) -> bool:
        """In Chinese and Japanese, so does each token that starts with a whole character."""
        first = self.tokenizer.backend_tokenizer.decode([token])[:1] or " "
        return first.isspace() or unicodedata.name(first, "").startswith(("CJK", "HIRA", "KATA"))

    @cached_property
    def _normalize(self) -> Any:
        library = import_module("transformers.models.whisper.english_normalizer")
        if self.normalizer == "whisper-basic":
            return library.BasicTextNormalizer()
        return library.EnglishTextNormalizer(self.tokenizer.english_spelling_normalizer or {})


def _tokenizer(source: str, folder: Path | None) -> Any:
    loaded = tokenizer.make({"kind": "pretrained", "source": source}, folder)
    if not hasattr(loaded, "english_spelling_normalizer"):
        raise InputError(f"The tokenizer of {source} is not Whisper's. {MODEL_HINT}")
    return loaded
