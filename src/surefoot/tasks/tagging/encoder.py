"""A Hugging Face encoder as a tagger. Each word is scored at its first subword."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from surefoot.tasks import pretrained
from surefoot.tasks.base import Spec
from surefoot.tasks.tagging.presets import PRESETS
from surefoot.tasks.tagging.tagger import Batch, Tagger
from surefoot.tasks.tagging.words import Words

_LONGEST = 512
_SUBWORDS_AT_ONCE = 2048
_COST_OF_A_GROUP = 96  # in subwords: each group writes a gradient for every weight


class EncoderTagger(Tagger):
    def __init__(self, spec: Spec, source: str) -> None:
        super().__init__(spec)
        transformers = pretrained.library(f"The model {source}")
        way_out = f"Give a preset ({', '.join(PRESETS)}), or an encoder's name or folder."
        with pretrained.loading(source, way_out):
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            config.id2label = dict(enumerate(self.tags))
            config.label2id = {tag: number for number, tag in enumerate(self.tags)}
            pretrained.set_dropout(config, spec["dropout"])
            self.subwords = transformers.AutoTokenizer.from_pretrained(
                source, add_prefix_space=True, trust_remote_code=False
            )
            self.network = transformers.AutoModelForTokenClassification.from_pretrained(
                source,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,  # a head trained for other labels
                trust_remote_code=False,
            )
        self.network.train()
        probe = self.subwords(["a"], is_split_into_words=True)
        own = [place for place, word in enumerate(probe.word_ids()) if word is not None]
        self._opening, self._closing = probe.input_ids[: own[0]], probe.input_ids[own[-1] + 1 :]
        positions = getattr(config, "max_position_embeddings", None) or _LONGEST
        longest = min(_LONGEST, self.subwords.model_max_length, positions - 2)
        self._room: int = longest - len(self._opening) - len(self._closing)

    def encode(self, words: Words) -> tuple[Tensor, ...]:
        """Subwords [windows, longest], lengths [windows], and each word's window and place."""
        tokens = words.tokens()
        distinct = list(dict.fromkeys(tokens))
        encoded = self.subwords(
            [[token] for token in distinct], is_split_into_words=True, add_special_tokens=False
        )
        nothing = [self.subwords.unk_token_id or 0]  # for a word that the tokenizer deletes
        pieces = {t: ids or nothing for t, ids in zip(distinct, encoded.input_ids, strict=True)}
        windows: list[Tensor] = []
        places = []
        for start, end in pairwise(words.offsets.tolist()):
            ids: list[int] = []
            heads = []
            for token in tokens[start:end]:
                heads.append(len(ids))
                ids += pieces[token]
            # Windows overlap by half, and a word is read in the one where it is nearest the middle.
            stride = self._room // 2
            begins = [*range(0, len(ids) - self._room, stride), max(0, len(ids) - self._room)]
            for head in heads:
                nearest = min(max(0, (head - stride // 2) // stride), len(begins) - 1)
                places.append((len(windows) + nearest, len(self._opening) + head - begins[nearest]))
            for begin in begins if ids else ():
                window = [*self._opening, *ids[begin : begin + self._room], *self._closing]
                windows.append(torch.tensor(window))
        padded = pad_sequence(windows, True, self.subwords.pad_token_id or 0)
        return padded, torch.tensor([len(window) for window in windows]), *torch.tensor(places).T

    def forward(self, subwords: Tensor, lengths: Tensor, window: Tensor, place: Tensor) -> Tensor:
        """Windows run in groups of like length, which bounds both padding and memory."""
        order = lengths.argsort(descending=True, stable=True)
        ordered, groups, done = lengths[order].tolist(), [], 0
        while done < len(order):
            longest = ordered[done]
            near = ordered[done : done + max(1, _SUBWORDS_AT_ONCE // longest)]
            members = order[done : done + _worth_padding(near)]
            mask = torch.arange(longest, device=lengths.device) < lengths[members, None]
            logits = self.network(subwords[members, :longest], attention_mask=mask.long()).logits
            groups.append(logits[mask])
            done += len(members)
        first = (lengths[order].cumsum(0) - lengths[order])[order.argsort()]
        return torch.cat(groups)[first[window] + place]

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return functional.cross_entropy(
            scores.float(), batch.tags, ignore_index=-1, reduction="sum"
        )

    def save(self, folder: Path) -> None:
        """As plain `from_pretrained` reads it."""
        self.network.save_pretrained(folder)
        self.subwords.save_pretrained(folder)


def _worth_padding(lengths: list[int]) -> int:
    """How many of the falling `lengths` to run together, before a new group would be cheaper."""
    savings = [(lengths[0] - n) * (len(lengths) - place) for place, n in enumerate(lengths)]
    best = savings.index(max(savings))
    return _worth_padding(lengths[:best]) if savings[best] > _COST_OF_A_GROUP else len(lengths)
