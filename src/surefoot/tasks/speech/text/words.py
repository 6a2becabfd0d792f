"""Joining the tokens of a transcript into words, with their times."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from surefoot.tasks.speech.models.forced_alignment import Emission
from surefoot.tasks.speech.text.tokenizer import Units


class Word(TypedDict):
    word: str
    start: float
    end: float
    confidence: float


class Transcript(NamedTuple):
    text: str
    words: list[Word]
    """Empty unless they were asked for."""


def timed_words(
    units: Units, emissions: Sequence[Emission], offset: float, frame_seconds: float
) -> list[Word]:
    """Return the words. `offset` is the time of the first frame, in seconds."""
    groups: list[list[Emission]] = []
    for one in emissions:
        if not groups or units.starts_word(one.token):
            groups.append([])
        groups[-1].append(one)
    words: list[Word] = []
    for group in groups:
        # A space of its own may be emitted anywhere in the pause before the word.
        heard = [one for one in group if units.decode((one.token,))] or group
        start, end = (round(offset + n * frame_seconds, 3) for n in (heard[0].start, heard[-1].end))
        confidence = round(min(one.probability for one in heard), 3)
        texts = units.decode(tuple(one.token for one in group)).split()
        words += [Word(word=text, start=start, end=end, confidence=confidence) for text in texts]
    return words
