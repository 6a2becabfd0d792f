"""Summing gradients over the workers, with the step's scalars in the same round trip.

Each allocation here is tried again when it fails, while the other ranks wait.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from surefoot.allocation import patiently
from surefoot.parallel.group import Group
from surefoot.sparse import sum_rows

_BUCKET = 1 << 22  # elements: bounds the extra memory that a large model needs


def sum_gradients(
    group: Group,
    dense: Sequence[Tensor],
    sparse: Sequence[Tensor],
    scalars: Sequence[float | Tensor],
) -> tuple[Tensor, Tensor]:
    """Leave each parameter's summed gradient on every rank. Sparse ones go in and out coalesced.

    Returns the summed scalars, and how many ranks had a gradient for each dense parameter: where
    none had, it is now zeros. Both stay on the device.
    """
    for table in sparse:
        if table.grad is not None and not table.grad.is_sparse:  # it is tied to a dense layer
            table.grad = table.grad.to_sparse(1)
    used = [float(parameter.grad is not None) for parameter in dense]
    touched = [
        len(table.grad.values()) if table.grad is not None and rank == group.rank else 0
        for table in sparse
        for rank in range(group.size)
    ]
    plain = [0 if isinstance(scalar, Tensor) else scalar for scalar in scalars]
    header = torch.tensor([*plain, *used, *touched], dtype=torch.float32)
    header = header.to(group.device, non_blocking=True)
    for place, scalar in enumerate(scalars):
        if isinstance(scalar, Tensor):
            header[place].copy_(scalar.reshape(()), non_blocking=True)

    gradients = [patiently(partial(_dense_gradient, parameter)) for parameter in dense]
    for bucket in _buckets([header, *gradients]):
        _sum_bucket(group, bucket)
    totals, users, counts = header.split([len(scalars), len(used), len(touched)])
    for table, some in zip(sparse, counts.view(-1, group.size), strict=True):
        _sum_sparse(group, table, some.long().tolist())
    return totals, users


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    yield bucket


def _sum_bucket(group: Group, bucket: list[Tensor]) -> None:
    if len(bucket) == 1 and bucket[0].is_contiguous():
        group.add(bucket[0].view(-1))
        return
    flat = patiently(lambda: torch.cat([tensor.reshape(-1) for tensor in bucket]))
    group.add(flat)
    for tensor, total in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
        tensor.copy_(total.view_as(tensor))


def _sum_sparse(group: Group, table: Tensor, counts: list[int]) -> None:
    """Exchange only the rows that were touched. Each rank adds them up in the same order."""
    if not any(counts):
        return
    rows = patiently(lambda: torch.empty(sum(counts), dtype=torch.int64, device=table.device))
    values = patiently(lambda: table.new_empty(sum(counts), table.shape[1]))
    if table.grad is not None:
        rows.split(counts)[group.rank].copy_(table.grad.indices()[0])
        values.split(counts)[group.rank].copy_(table.grad.values())
    group.share(rows.split(counts), values.split(counts))
    table.grad = patiently(lambda: sum_rows(rows[:, None], values, table.shape))
