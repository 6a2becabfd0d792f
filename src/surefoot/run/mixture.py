"""`data.weights`: mixing several training corpora in given proportions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from surefoot.config.schema import Data
from surefoot.data.corpus import Corpus
from surefoot.errors import InputError
from surefoot.tasks.base import Task

_LEAST_LABELLED_RATIO = 0.25


@dataclass(frozen=True)
class Mix:
    """The training corpora and their weights."""

    main: Corpus
    """An epoch is one pass over it: the first of the largest weight, or what a teacher labelled."""
    others: Sequence[tuple[Corpus, float]] = ()
    """The other corpora, each with its weight relative to the main one."""
    names: Sequence[str] = ()

    @classmethod
    def of(cls, data: Data, train: Corpus, task: Task) -> "Mix":
        """Split the training corpus into one part for each entry of `data.train`."""
        if not data.weights:
            return cls(train)
        if len(data.weights) != len(data.train):
            raise InputError(
                f"data.weights has {len(data.weights)} numbers, and data.train has "
                f"{len(data.train)} entries. Give one weight for each --train."
            )
        unclaimed = {Path(file).resolve(): number for number, file in enumerate(train.files)}
        parts = []
        for name, weight in zip(data.train, data.weights, strict=True):
            files = [file.resolve() for file in task.build_data_format().find_files([name])]
            corpus = train.part([unclaimed.pop(file) for file in files if file in unclaimed])
            if not corpus.examples:
                raise InputError(
                    f"{name} has a weight, but no rows of its own to train on. Its files are "
                    "empty, dev files, or named by an earlier --train. Remove it and its weight."
                )
            parts.append((corpus, weight, name))
        (main, main_weight, _), *rest = parts = sorted(parts, key=lambda part: -part[1])
        others = [(corpus, weight / main_weight) for corpus, weight, _ in rest]
        return cls(main, others, [name for _, _, name in parts])

    def with_unlabelled(self, train: Corpus, unlabelled: Corpus) -> tuple[Corpus, "Mix"]:
        """Mix in the rows that a teacher has labelled. Return all training rows, and the new mix.

        `train` is what this mix was made of. It is repeated if it would be too small a share.
        """
        joined = train.followed_by(unlabelled)
        added = joined.part(range(len(train.entries), len(joined.entries)))
        # None of these rows is held out.
        added = replace(added, examples=unlabelled.examples, units=unlabelled.units, lowest_key=0)
        share = max(self.as_corpus().units / added.units, _LEAST_LABELLED_RATIO)
        ratios = [(self.main, 1), *self.others]
        others = [(one, share * ratio / sum(r for _, r in ratios)) for one, ratio in ratios]
        return joined, Mix(added, others, ["the teacher", *(self.names or ["the labelled data"])])

    def as_corpus(self) -> Corpus:
        """Return a corpus with the size of one epoch, from which a task chooses its defaults."""
        passes = self._passes()
        examples = round(sum(corpus.examples * count for corpus, count in passes))
        units = sum(corpus.units * count for corpus, count in passes)
        return replace(self.main, examples=examples, units=units)

    def describe(self, unit: str) -> str:
        """Return a sentence that says how much of an epoch comes from each corpus."""
        total = self.as_corpus().units
        descriptions = [
            f"{corpus.units * count / total:.0%} from {name} ({count:.0%} of its rows)"
            for (corpus, count), name in zip(self._passes(), self.names, strict=True)
        ]
        return f"An epoch has {total:,.0f} {unit}: {', '.join(descriptions)}."

    def _passes(self) -> list[tuple[Corpus, float]]:
        """Return each corpus with the number of passes over it in one epoch."""
        others = [(other, ratio * self.main.units / other.units) for other, ratio in self.others]
        return [(self.main, 1), *others]
