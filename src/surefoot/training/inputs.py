"""A run's data: read once, and judged as a whole."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from surefoot import machine
from surefoot.data.cache import Cache
from surefoot.data.corpus import Corpus, Problem, problem
from surefoot.data.ingest import ingest
from surefoot.data.text import UnreadableFile
from surefoot.errors import InputError
from surefoot.events import Listener, describe, notice
from surefoot.protocols import FILTERED, Rejected
from surefoot.quantities import as_bytes
from surefoot.tasks.registry import BUILT_IN, Reading, Recipe
from surefoot.training.settings import Settings

_FOR_SCORING = re.compile(r"dev|devtest|val|valid|validation|eval|(news)?test[ab]?")


def memory_limit(settings: Settings) -> int:
    return min(as_bytes(settings.memory.limit or machine.memory()), machine.memory())


def open_cache(settings: Settings, listener: Listener) -> Cache:
    folder = Path(settings.data.cache_dir).expanduser() if settings.data.cache_dir else None
    return Cache(folder, as_bytes(settings.data.cache_size), listener)


@dataclass(frozen=True)
class Inputs:
    splits: dict[str, Corpus]
    unreadable: dict[str, list[UnreadableFile]]
    default_task: str | None = None
    """The task that read them, if the user named none."""

    @classmethod
    def read(
        cls,
        recipe: Recipe,
        patterns: dict[str, list[str]],
        cache: Cache,
        workers: int | None,
        how: Callable[[list[Path]], Reading],
    ) -> "Inputs":
        """`how` is given the training files, since a vocabulary may be built from them."""
        files = {split: recipe.create().find_files(some) for split, some in patterns.items()}
        if shared := {f.resolve() for f in files.get("dev", ())}:
            apart = [file for file in files["train"] if file.resolve() not in shared]
            if count := len(files["train"]) - len(apart):
                what = (
                    "are not trained on" if apart else "are all of them, which flatters the score"
                )
                message = f"Training files that are dev files too: {count:,}. They {what}."
                cache.listener(notice("dev-among-train", message))
            files["train"] = apart or files["train"]
        workers, reading = workers or machine.processes(), how(files.get("train", []))
        corpora, failures = ingest(list(files.values()), reading, cache, workers)
        corpora = [replace(corpus, vocabulary=reading.vocabulary) for corpus in corpora]
        unreadable = {split: [f for f in failures if f.path in files[split]] for split in files}
        return cls(dict(zip(files, corpora, strict=True)), unreadable)

    @classmethod
    def of_run(
        cls, settings: Settings, cache: Cache, how: Callable[[list[Path]], Reading]
    ) -> "Inputs":
        if not settings.data.train:
            raise InputError("No training data. Give --train PATH, or data.train in the config.")
        patterns = {"train": settings.data.train}
        if settings.data.dev:
            patterns["dev"] = settings.data.dev
        workers = settings.parallel.workers or machine.processes(memory_limit(settings))
        inputs = cls.read(settings.recipe, patterns, cache, workers, how)
        return replace(inputs, default_task=None if "task" in settings.chosen() else settings.task)

    @property
    def rejected(self) -> int:
        return sum(corpus.rejected for corpus in self.splits.values())

    def problems(self) -> Iterator[Problem]:
        """Every file and row that cannot be used."""
        for split, corpus in self.splits.items():
            for failure in self.unreadable[split]:
                rejected = Rejected(failure.line, "unreadable-file", failure.reason)
                yield problem(split, str(failure.path), rejected)
            yield from corpus.problems(split)

    def difference(self, split: str, digests: list[str]) -> str | None:
        """How a split differs from the files that had those digests."""
        entries = self.splits[split].entries if split in self.splits else []
        if [entry.digest for entry in entries] == digests:
            return None
        changed = next((entry.file for entry in entries if entry.digest not in digests), None)
        return f"{changed} is new or changed" if changed else "a file is gone, or out of order"

    def meant_for_scoring(self, patterns: list[str]) -> list[str]:
        """Files named like a dev or test set, that a folder or glob took with the training set."""
        files = [entry.file for entry in self.splits["train"].entries]
        named = {os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns}
        paths = {file: Path(os.path.abspath(file)) for file in files}
        common = set.intersection(*({*path.parents} for path in paths.values()))
        words = {file: _words_in(path, common) for file, path in paths.items()}
        others = [file for file in files if "train" not in words[file]]
        return [
            file
            for file in (others if len(others) < len(files) else ())
            if any(map(_FOR_SCORING.fullmatch, words[file]))
            and named.isdisjoint(map(str, (paths[file], paths[file].with_suffix(""))))
        ]

    def obstacles(self, max_bad_fraction: float, shown: bool = False) -> Iterator[str]:
        """Each reason that the data as a whole cannot be used. `problems` may have been `shown`."""
        for split, corpus in self.splits.items():
            for failure in self.unreadable[split]:
                yield f"{failure.path} cannot be read." if shown else str(failure)
            total = corpus.examples + corpus.rejected
            if corpus.bad > max_bad_fraction * total or (corpus.bad and not corpus.examples):
                bad = (p for p in corpus.problems(split) if p["code"] != FILTERED)
                first = "".join(f"\n  {describe(p)}" for p in islice(bad, 3))
                way_out = ", or raise guard.max_bad_fraction" if corpus.examples else ""
                where = "" if shown else f"The first:{first}\n`surefoot check` lists them all. "
                count = f"{corpus.bad:,} of {total:,} {split} rows"
                yield f"{count} are bad. {where}Mend them{way_out}."
            elif total and not corpus.examples:
                first = describe(next(corpus.problems(split)))
                yield f"All {total:,} {split} rows are filtered out. The first:\n  {first}"
            elif not total and not self.unreadable[split]:
                files = ", ".join(entry.file for entry in corpus.entries[:3])
                yield f"The {split} data has no rows ({files}). Check that it is the right file."
        if self.default_task and not self.splits["train"].examples:
            others = " or ".join(name for name in BUILT_IN if name != self.default_task)
            yield f"The task is {self.default_task}, the default. For other data: --task {others}"

    def require_usable(self, max_bad_fraction: float) -> None:
        if obstacles := list(self.obstacles(max_bad_fraction)):
            raise InputError("\n".join(obstacles))


def _words_in(path: Path, shared_folders: set[Path]) -> list[str]:
    own = " ".join(one.name for one in (path, *path.parents) if one not in shared_folders)
    return re.findall("[a-z]+", own.lower())
