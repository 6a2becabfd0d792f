"""Subtitles in SRT and WebVTT, from timed words."""

import html
from collections.abc import Iterator, Sequence
from typing import Literal

from surefoot.tasks.speech.text.words import Word

_MAX_CHARACTERS, _MAX_SECONDS, _MAX_PAUSE = 42, 7, 1
_LINGER = 0.5  # seconds for which a cue stays after its last word, if the next leaves room


def subtitles(words: Sequence[Word], text: str, format: Literal["srt", "vtt"]) -> str:
    """Return the file's content. `text` shows whether the language has spaces between words."""
    space = " " if len(text.split()) >= len(words) else ""
    cues, blocks = list(_cues(words, len(space))), ["WEBVTT\n"] * (format == "vtt")
    for number, cue in enumerate(cues, 1):
        end = cue[-1]["end"] + _LINGER
        if number < len(cues):
            end = max(min(end, cues[number][0]["start"]), cue[-1]["end"])
        times = f"{_clock(cue[0]['start'])} --> {_clock(end)}"
        line = space.join(word["word"] for word in cue)
        if format == "srt":
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{line}\n")
        else:
            blocks.append(f"{times}\n{html.escape(line, quote=False)}\n")
    return "".join(f"{block}\n" for block in blocks)


def _cues(words: Sequence[Word], gap: int) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            word["start"] - cue[-1]["end"] > _MAX_PAUSE
            or word["end"] - cue[0]["start"] > _MAX_SECONDS
            or sum(len(one["word"]) + gap for one in cue) + len(word["word"]) > _MAX_CHARACTERS
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
