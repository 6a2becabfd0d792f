"""`eval`: a saved model's scores on some files, from all cores."""

from collections import Counter
from functools import partial
from itertools import islice
from typing import Any

from surefoot import machine
from surefoot.errors import GaveUp
from surefoot.events import Listener, describe, notice
from surefoot.processes import Crew, Deferred
from surefoot.tasks.base import all_scores, device_for
from surefoot.tasks.registry import Reading
from surefoot.tasks.saved import SavedModel
from surefoot.training.config import options_in, read_settings
from surefoot.training.inputs import Inputs, open_cache
from surefoot.training.job import uses_gpu

_COUNT = Deferred("surefoot.training.worker", "count_share")
_BLOCKS_PER_WORKER = 100  # fewer take less time than starting a process
_ROWS_SHOWN = 10


def evaluate(
    saved: SavedModel,
    patterns: list[str],
    overrides: dict[str, Any],
    device: str,
    dtype: str,
    listener: Listener,
) -> dict[str, Any]:
    """`overrides` are the settings that say how to read: the cache's, and the task's options."""
    settings = read_settings(None, overrides)
    saved = saved.with_options(options_in(overrides, "eval", also="data.cache_"))
    reading = Reading(saved.recipe, saved.spec.get("vocabulary"), saved.folder)
    task = saved.recipe.create()
    device = device_for(task, device)
    with open_cache(settings, listener) as cache:
        inputs = Inputs.read(saved.recipe, {"eval": patterns}, cache, None, lambda _: reading)
        inputs.require_usable(max_bad_fraction=1)
        for problem in islice(inputs.problems(), _ROWS_SHOWN):
            listener(notice("bad-rows", f"Left out: {describe(problem)}"))
        corpus, workers = inputs.splits["eval"], 1
        if task.units_per_worker() and not uses_gpu(device):
            workers = max(1, min(machine.processes(), len(corpus.blocks) // _BLOCKS_PER_WORKER))
        with Crew(workers, machine.cores() // workers) as crew:
            count = partial(_COUNT, saved, corpus, workers, device, dtype)
            shares, lists, in_fp32 = zip(*crew.map(count, range(workers)), strict=True)
    failed = [corpus.problem("eval", *one) for some in lists for one in some]
    if len(failed) == corpus.examples:
        raise GaveUp(f"No example can be scored, so suspect the model. {describe(failed[0])}")
    for problem in failed[:_ROWS_SHOWN]:
        listener(notice("bad-rows", f"Left out: {describe(problem)}"))
    if sum(in_fp32):
        message = f"{sum(in_fp32):,} examples ran in fp32, since their batch overflows in {dtype}."
        listener(notice("overflow", message))
    counts: Counter[str] = Counter()
    for share in shares:
        counts.update(share)
    return {"excluded": inputs.rejected + len(failed), **all_scores(task, counts)}
