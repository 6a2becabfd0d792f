"""A language model and hotwords, as bonuses for the tokens of a beam search.

Both follow the text that the tokens spell, so it does not matter how a word is cut into units.
"""

import math
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.data.formats import text
from surefoot.errors import InputError
from surefoot.tasks.speech.search import arpa
from surefoot.tasks.speech.search.base import Bias
from surefoot.tasks.speech.text.units import Units
from surefoot.tasks.vocab.files import SPACE

_UNLISTED = -10 * math.log(10)  # added to the log-probability of a word that the model lacks
_CACHED_STEPS = 1 << 16


def _spellings(units: Units) -> list[str]:
    """Return each token's text, with a space first if it starts a word."""
    return [
        " " * units.starts_word(n) + token.removeprefix(SPACE)
        for n, token in enumerate(units.tokens)
    ]


class _InWord(NamedTuple):
    history: arpa.Words
    letters: str


class LanguageModel:
    """Shallow fusion. An unfinished word counts as the commonest word that starts like it."""

    def __init__(
        self, path: Path, units: Units, weight: float, word_bonus: float, extra: Collection[str]
    ) -> None:
        """A word of `extra` that the model lacks is as likely as its rarest word."""
        self._model = model = arpa.NgramModel(path, units.tidy)
        self._spellings, self._weight, self._word_bonus = _spellings(units), weight, word_bonus
        words = [word for word in model.ids if word not in (arpa.START, arpa.END, arpa.UNKNOWN)]
        if any(word.startswith(SPACE) for word in words):
            raise InputError(f"{path} is a model of subwords. Give one of words.")
        if all(units.encode(word)[1] for word in words):
            raise InputError(
                f"The model's units spell no word of {path}. Give one in its language."
            )
        self._unknown = model.ids.get(arpa.UNKNOWN, -1)
        alone = {word: model.log_probability((), model.ids[word]) for word in words}
        listed = {word: score for word, score in alone.items() if score is not None}
        rarest = min(listed.values(), default=_UNLISTED)
        self._extra = {word: rarest for word in extra if word not in model.ids}
        self._guesses: dict[str, float] = {}
        for word, score in (listed | self._extra).items():
            for prefix in (word[: n + 1] for n in range(len(word))):
                self._guesses[prefix] = max(score, self._guesses.get(prefix, -math.inf))
        self.start = _InWord(model.after((), model.ids.get(arpa.START, -1)), "")
        self.step = lru_cache(_CACHED_STEPS)(self._step)
        self.end = lru_cache(_CACHED_STEPS)(self._end)

    def _end(self, state: _InWord) -> float:
        bonus, history = self._finish_word(state)
        last = self._model.log_probability(history, self._model.ids.get(arpa.END, -1))
        return bonus + self._weight * (last or 0)

    def _step(self, state: _InWord, token: int) -> tuple[float, _InWord]:
        bonus, (history, letters), spelling = 0.0, state, self._spellings[token]
        if spelling.startswith(" "):
            (bonus, history), letters = self._finish_word(state), ""
        longer = letters + spelling.lstrip(" ")
        return bonus + self._guess(longer) - self._guess(letters), _InWord(history, longer)

    def _guess(self, letters: str) -> float:
        if not letters:
            return 0
        return self._weight * self._guesses.get(letters, _UNLISTED) + self._word_bonus

    def _finish_word(self, state: _InWord) -> tuple[float, arpa.Words]:
        """Return what replaces the guess by the word's own score, and the history after it."""
        history, letters = state
        if not letters:
            return 0, history
        word = self._model.ids.get(letters, self._unknown)
        score = self._model.log_probability(history, word)
        if score is None or word == self._unknown:
            score = self._extra.get(letters, (score or 0) + _UNLISTED)
        bonus = self._weight * score + self._word_bonus - self._guess(letters)
        return bonus, self._model.after(history, word)


class Hotwords:
    """A phrase earns its score for each of its tokens, as it is spelled out.

    A match that breaks off gives all of it back. The state is the longest end of the text that
    starts a phrase. A phrase has a space on both sides, so it matches only whole words.
    """

    start = " "

    def __init__(self, given: str | Sequence[str], units: Units, default_score: float) -> None:
        self._spellings = _spellings(units)
        self._whole: dict[str, float] = {}
        self._partial = {"": 0.0, " ": 0.0}
        for where, line in _phrases(given):
            match = re.fullmatch(r"(.*\S)\s+:\s*(-?\d+\.?\d*|-?\.\d+)", line)
            words, score = (match[1], float(match[2])) if match else (line, default_score)
            tokens, unknown = units.encode(units.tidy(words))
            if unknown or not tokens:
                raise InputError(
                    f"{where}: the model has no unit for {''.join(unknown) or words!r:.40}, so it "
                    f"cannot write {words!r:.60}. Spell it as in the training transcripts."
                )
            phrase = f" {''.join(self._spellings[token] for token in tokens).strip()} "
            self._whole[phrase] = total = score * len(tokens)
            for letters in range(len(phrase) - 1):
                prefix, earned = phrase[: letters + 1], total * letters / (len(phrase) - 2)
                self._partial[prefix] = max(earned, self._partial.get(prefix, 0))
        self.step = lru_cache(_CACHED_STEPS)(self._step)
        self.end = lru_cache(_CACHED_STEPS)(self._end)

    def words(self) -> set[str]:
        return {
            word for phrase, score in self._whole.items() if score > 0 for word in phrase.split()
        }

    def _end(self, state: str) -> float:
        bonus, state = self._read(state, " ")
        return bonus - self._partial[state]

    def _step(self, state: str, token: int) -> tuple[float, str]:
        return self._read(state, self._spellings[token])

    def _read(self, state: str, letters: str) -> tuple[float, str]:
        bonus = -self._partial[state]
        for letter in letters:
            if letter != " " or not state.endswith(" "):
                ends = [(state + letter)[n:] for n in range(len(state) + 2)]
                bonus += sum(self._whole.get(one, 0) for one in ends)
                state = next(one for one in ends if one in self._partial)
        return bonus + self._partial[state], state


def _phrases(given: str | Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each phrase of a file or a list, after the place to name in an error."""
    if not isinstance(given, str):
        return (("options.hotwords", one.strip()) for one in given)
    if not (path := Path(given).expanduser()).is_file():
        raise InputError(
            f"options.hotwords is {given}, which is no file. Give a file with a phrase on each "
            "line, or a list, as in [Ada, New York]."
        )
    lines = enumerate(map(str.strip, text.lines(path)), 1)
    return ((f"{path}:{number}", line) for number, line in lines if line)


class Together:
    """The sum of several biases."""

    def __init__(self, parts: Sequence[Bias]) -> None:
        self._parts, self.start = parts, tuple(part.start for part in parts)

    def step(self, state: Any, token: int) -> tuple[float, Hashable]:
        steps = [part.step(own, token) for part, own in zip(self._parts, state, strict=True)]
        return sum(bonus for bonus, _ in steps), tuple(own for _, own in steps)

    def end(self, state: Any) -> float:
        return sum(part.end(own) for part, own in zip(self._parts, state, strict=True))
