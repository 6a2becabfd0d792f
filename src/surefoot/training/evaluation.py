"""Scoring a model on a corpus of any size. Only counts are kept, and counts add up."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import pyarrow as pa
import torch
from torch import nn

from surefoot.data.corpus import Corpus
from surefoot.data.rows import cut, sizes
from surefoot.tasks.base import Task
from surefoot.tensors import to_device

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_EXAMPLES_IN_A_BATCH = 512


def precision(device: torch.device, dtype: str) -> AbstractContextManager[object]:
    return nullcontext() if dtype == "fp32" else torch.autocast(device.type, _DTYPES[dtype])


def count(
    task: Task, model: nn.Module, batches: Iterator[pa.Table], device: torch.device
) -> Counter[str]:
    counts: Counter[str] = Counter()
    was_training = model.training
    model.eval()
    with torch.no_grad():
        for rows in batches:
            counts.update(task.count(model, to_device(task.collate(model, rows), device)))
            counts["examples"] += len(rows)
    model.train(was_training)
    return counts


def batches_of(
    corpus: Corpus, part: int, parts: int, by_size: bool, limit: float | None
) -> Iterator[pa.Table]:
    """One share of a corpus. Without a `limit` in units, a batch is 512 average examples."""
    limit = limit or _EXAMPLES_IN_A_BATCH * corpus.units / corpus.examples
    for rows in corpus.scan(part, parts):
        if by_size:
            rows = rows.take(sizes(rows).argsort(kind="stable"))
        yield from (rows[start:end] for start, end in pairwise(cut(sizes(rows), limit)))
