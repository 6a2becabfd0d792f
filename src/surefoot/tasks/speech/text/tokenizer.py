"""Convert between text and token ids, given a vocabulary from `units.py`. Needs no torch."""

import base64
import re
import unicodedata
from typing import Any

from ....errors import require

_SPACE = "▁"
_UNKNOWN = re.compile(r"<unk>|\[unk\]", re.IGNORECASE)
SPECIAL = re.compile(r"<[^<>]+>|\[[A-Z]+\]")


class Units:
    """A tokenizer for characters, words or subwords."""

    normalizer: str | None = None
    """The name of what `normalized` does, if it does anything."""

    def __init__(self, vocabulary: dict[str, Any]) -> None:
        self.tokens: list[str] = vocabulary["tokens"]
        self.blank: int = vocabulary["blank"]
        self._kind, self._longest = vocabulary["kind"], max(map(len, self.tokens))
        self._ids = {token: n for n, token in enumerate(self.tokens) if n != self.blank}
        self._unknown = next((n for t, n in self._ids.items() if _UNKNOWN.fullmatch(t)), None)
        letters = "".join(token for token in self._ids if not SPECIAL.fullmatch(token))
        self._fold_case = (
            str.upper if letters.isupper() else str.lower if letters.islower() else str
        )
        stored = vocabulary.get("sentencepiece")
        self._sentencepiece = processor(base64.b64decode(stored)) if stored else None

    def tidy(self, text: str) -> str:
        """Normalize text for training and scoring. If the tokens have one case, fold to it."""
        return self._fold_case(tidy(text))

    def normalized(self, text: str) -> str:
        """Return a transcript or an output as it is compared in the error rates."""
        return text

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        """Return the ids of normalized text, and its unknown parts, which become <unk> or drop."""
        parts = self._tokenize(text)
        ids = (self._ids.get(part, self._unknown) for part in parts)
        return [n for n in ids if n is not None], [part for part in parts if part not in self._ids]

    def joined(self, first: list[int], second: list[int]) -> list[int]:
        """Return the ids of one text and then another. Only characters need a space between."""
        space = self._ids.get(_SPACE) if self._kind == "characters" else None
        if space is None or not (first and second) or space in (first[-1], second[0]):
            return first + second
        return [*first, space, *second]

    def decode(self, ids: tuple[int, ...]) -> str:
        parts = [self.tokens[n] for n in ids]
        if self._kind == "words":
            return " ".join(parts)
        if self._sentencepiece:
            return tidy(self._sentencepiece.decode_pieces(parts))
        visible = (p for p in parts if not SPECIAL.fullmatch(p) or _UNKNOWN.fullmatch(p))
        return tidy("".join(visible).replace(_SPACE, " "))

    def starts_word(self, token: int) -> bool:
        """Characters with no space among them, as for Chinese, each count as a word."""
        has_no_spaces = self._kind == "characters" and _SPACE not in self._ids
        return self._kind == "words" or has_no_spaces or self.tokens[token].startswith(_SPACE)

    def _tokenize(self, text: str) -> list[str]:
        if self._sentencepiece:
            return list(self._sentencepiece.encode(text, out_type=str))
        if self._kind == "words":
            return text.split()
        if self._kind == "characters":
            return list(text.replace(" ", _SPACE if _SPACE in self._ids else ""))
        rest, parts = _SPACE + text.replace(" ", _SPACE), []
        while rest:  # subwords with no SentencePiece model: greedy longest match
            sizes = range(min(self._longest, len(rest)), 1, -1)
            parts.append(next((rest[:n] for n in sizes if rest[:n] in self._ids), rest[0]))
            rest = rest[len(parts[-1]) :]
        return parts


def tidy(text: str) -> str:
    """Normalize to NFC, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def processor(content: bytes) -> Any:
    """Load a serialized SentencePiece model."""
    library = require("sentencepiece", "speech", "A SentencePiece model")
    return library.SentencePieceProcessor(model_proto=content)
