"""The options that say how a model's outputs become text."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from surefoot.errors import InputError
from surefoot.tasks.speech.search.base import Bias
from surefoot.tasks.speech.search.biases import Hotwords, LanguageModel, Together
from surefoot.tasks.speech.text.units import Units

_BEAM_WITH_BIAS = 8


@dataclass(frozen=True)
class Decoding:
    """docs/settings.md explains the fields, as the speech task's options."""

    head: str = "ctc"
    given_beam: int | None = None
    max_symbols_per_frame: int | None = None
    lm: str | None = None
    lm_weight: float = 0.5
    word_bonus: float = 1.5
    hotwords: str | tuple[str, ...] = ()
    hotword_score: float = 1.5

    def __post_init__(self) -> None:
        if self.is_biased and self.given_beam == 1:
            raise InputError("options.lm and options.hotwords need beam search. Use --beam 8.")

    @property
    def is_biased(self) -> bool:
        return bool(self.lm or self.hotwords)

    @property
    def beam(self) -> int:
        return self.given_beam or (_BEAM_WITH_BIAS if self.is_biased else 1)

    @lru_cache(2)  # noqa: B019 - the files are read once for each loaded model
    def bias(self, units: Units) -> Bias | None:
        hotwords = Hotwords(self.hotwords, units, self.hotword_score) if self.hotwords else None
        if not self.lm:
            return hotwords
        if not (path := Path(self.lm).expanduser()).is_file():
            raise InputError(f"options.lm is {self.lm}, which is no file. Give an ARPA file.")
        extra = hotwords.words() if hotwords else ()
        model = LanguageModel(path, units, self.lm_weight, self.word_bonus, extra)
        return Together([hotwords, model]) if hotwords else model
