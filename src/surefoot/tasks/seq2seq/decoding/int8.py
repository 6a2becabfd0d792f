"""Searching in CTranslate2, so that `eval` and `predict` show what an int8 export really gives."""

from pathlib import Path
from typing import Any

import torch

from surefoot.errors import InputError, require
from surefoot.tasks.seq2seq.decoding.search import Hypothesis, Search
from surefoot.tasks.seq2seq.passes import Padded
from surefoot.utils.files import read_json

DECODING = "decoding.json"


class Int8Search:
    def __init__(self, folder: Path, tokenizer: Any) -> None:
        library = require("ctranslate2", "ctranslate2", "An int8 export")
        self._translator = library.Translator(str(folder), intra_threads=torch.get_num_threads())
        self._tokenizer, self._settings = tokenizer, read_json(folder / DECODING)

    def __call__(self, source: Padded, how: Search, count: int) -> list[list[Hypothesis]]:
        if how.sampler:
            raise InputError("An int8 export gives no samples. Name the run that it came from.")
        rows = (ids[real].tolist() for ids, real in zip(source.ids, source.real, strict=True))
        tokens = list(map(self._tokenizer.convert_ids_to_tokens, rows))
        asked = {"beam_size": how.beam, "max_decoding_length": how.longest, "max_input_length": 0}
        results = self._translator.translate_batch(
            tokens,
            [self._settings["target_prefix"]] * len(tokens),
            **self._settings["options"] | asked,
            num_hypotheses=count,
            return_end_token=True,
        )
        to_ids = self._tokenizer.convert_tokens_to_ids
        return [[Hypothesis(to_ids(one), None) for one in some.hypotheses] for some in results]
