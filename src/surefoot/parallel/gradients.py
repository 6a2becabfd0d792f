"""Summing gradients over the workers, with the step's scalars in the same round trip."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from surefoot.parallel.group import Group
from surefoot.sparse import coalesce, sum_rows

_BUCKET = 1 << 22  # elements: bounds the extra memory that a large model needs


def sum_gradients(
    group: Group, dense: Sequence[Tensor], sparse: Sequence[Tensor], scalars: list[float]
) -> list[float]:
    """Leave each parameter's summed gradient on every rank, and return the summed scalars.

    Sparse gradients come out coalesced. A parameter that no rank used keeps no gradient, as it
    would with one worker.
    """
    for table in sparse:
        table.grad = None if table.grad is None else coalesce(table.grad)
    if group.size == 1:
        return scalars

    used = [float(parameter.grad is not None) for parameter in dense]
    touched = [
        len(table.grad.values()) if table.grad is not None and rank == group.rank else 0
        for table in sparse
        for rank in range(group.size)
    ]
    header = torch.tensor([*scalars, *used, *touched], dtype=torch.float32, device=group.device)
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in dense]
    for bucket in _buckets([header, *gradients]):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        group.add(flat)
        for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(total.view_as(tensor))

    totals = iter(header.tolist())
    scalars = [next(totals) for _ in scalars]
    for parameter, gradient in zip(dense, gradients, strict=True):
        parameter.grad = gradient if next(totals) else None
    for table in sparse:
        _sum_sparse(group, table, [int(next(totals)) for _ in range(group.size)])
    return scalars


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    for tensor in tensors:
        if bucket and sum(t.numel() for t in bucket) + tensor.numel() > _BUCKET:
            yield bucket
            bucket = []
        bucket.append(tensor)
    yield bucket


def _sum_sparse(group: Group, table: Tensor, counts: list[int]) -> None:
    """Exchange only the rows that were touched. Each rank adds them up in the same order."""
    if not any(counts):
        return
    rows = torch.empty(sum(counts), dtype=torch.int64, device=table.device)
    values = table.new_empty(sum(counts), table.shape[1])
    if table.grad is not None:
        rows.split(counts)[group.rank].copy_(table.grad.indices()[0])
        values.split(counts)[group.rank].copy_(table.grad.values())
    group.share(rows.split(counts), values.split(counts))
    table.grad = sum_rows(rows[:, None], values, table.shape)
