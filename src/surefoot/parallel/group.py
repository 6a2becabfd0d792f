"""The workers of one run. Every rank must make the same calls here, in the same order."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from surefoot.allocation import is_allocation_failure
from surefoot.parallel.wire import dtype_of, outline


class Disconnected(RuntimeError):
    """An exchange with another process has failed."""


@contextmanager
def talking() -> Iterator[None]:
    """The backends raise plain errors, which could not be told from a bug further up."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, Disconnected) or is_allocation_failure(error):
            raise
        said = re.sub(r"^\[.*?\] |\. This is typically.*", "", str(error).partition("\n")[0])
        raise Disconnected(said) from error


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    members: distributed.ProcessGroup | None = None
    """None for all the processes that there are."""
    on_call: Callable[[], None] = lambda: None
    """Called on entering each exchange. The rank that has entered the fewest is the late one."""

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> "Group":
        """The ranks that a model wrapped in DDP is trained on. Any other model has one."""
        if not isinstance(model, DistributedDataParallel):
            return cls(device=device)
        members = model.process_group
        return cls(members.rank(), members.size(), device, members)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            moved = tensor.detach().to(self.device).contiguous()  # mostly the tensor itself
            self.on_call()
            with talking():
                distributed.broadcast(moved, self._world_rank(0), self.members)
            tensor.detach().copy_(moved)

    def from_leader(
        self, value: Any, tensors: Mapping[str, Tensor]
    ) -> tuple[Any, dict[str, Tensor]]:
        """Rank 0's value and tensors, of which the others need know nothing beforehand."""
        value, outlines = self.gather([value, outline(tensors)] if self.leads else None)[0]
        if not self.leads:
            tensors = {n: torch.empty(shape, dtype=dtype_of(kind)) for n, kind, shape in outlines}
        self.follow_leader(tensor for tensor in tensors.values() if tensor.numel())
        return value, dict(tensors)

    def add(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""
        if self.size > 1:
            self.begin(tensor)()

    def begin(self, tensor: Tensor, largest: bool = False) -> Callable[[], None]:
        """Start to sum in place, or to find the `largest`. Call the result to wait for it."""
        operation = distributed.ReduceOp.MAX if largest else distributed.ReduceOp.SUM
        self.on_call()
        with talking():
            work = distributed.all_reduce(tensor, operation, self.members, async_op=True)

        def wait() -> None:
            with talking():
                work.wait()

        return wait

    def share(self, *splits: Sequence[Tensor]) -> None:
        """Of each split, send this rank's part to all others and receive theirs, of any size."""
        transfers = [
            distributed.P2POp(operation, parts[owner], self._world_rank(peer), self.members)
            for parts in splits
            for peer in range(self.size)
            for operation, owner in ((distributed.irecv, peer), (distributed.isend, self.rank))
            if peer != self.rank and parts[owner].numel()
        ]
        self.on_call()
        with talking():
            for transfer in distributed.batch_isend_irecv(transfers) if transfers else ():
                transfer.wait()

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which travels as JSON."""
        if self.size == 1:
            return [value]
        mine = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        lengths[self.rank] = len(mine)
        self.add(lengths)
        parts = [torch.empty(n, dtype=torch.uint8, device=self.device) for n in lengths.tolist()]
        parts[self.rank].copy_(mine)
        self.share(parts)
        return [json.loads(part.cpu().numpy().tobytes()) for part in parts]

    def add_counts(self, counts: Mapping[str, float]) -> dict[str, float]:
        """Sum named counts. The ranks need not have the same names."""
        total: Counter[str] = Counter()
        for share in self.gather(counts):
            total.update(share)
        return dict(total)

    def _world_rank(self, rank: int) -> int:
        return distributed.get_global_rank(self.members, rank) if self.members else rank


def world_rank() -> int:
    """This process's place among all that torch.distributed has joined, or 0."""
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )
