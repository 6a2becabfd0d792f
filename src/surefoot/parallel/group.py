"""The workers of one run. Every rank must make the same calls here, in the same order."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, distributed, nn
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    members: distributed.ProcessGroup | None = None
    """None for all the processes that there are."""

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> "Group":
        """The ranks that a model wrapped in DDP is trained on. Any other model has one."""
        if not isinstance(model, DistributedDataParallel):
            return cls(device=device)
        members = model.process_group
        return cls(members.rank(), members.size(), device, members)

    @classmethod
    def join(cls, rank: int, size: int, device: torch.device, meeting_place: Path) -> "Group":
        """Meet the other workers on this machine through a file, and talk over loopback only."""
        if size > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback()
            backend = "nccl" if device.type == "cuda" else "gloo"
            store = FileStore(str(meeting_place), size)
            with _new_threads_wait_their_turn():
                distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        return cls(rank, size, device)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def follow_leader(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            moved = tensor.detach().to(self.device).contiguous()  # mostly the tensor itself
            distributed.broadcast(moved, self._world_rank(0), self.members)
            tensor.detach().copy_(moved)

    def add(self, tensor: Tensor) -> None:
        """Sum over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor, group=self.members)

    def share(self, *splits: Sequence[Tensor]) -> None:
        """Of each split, send this rank's part to all others and receive theirs, of any size."""
        transfers = [
            distributed.P2POp(operation, parts[owner], self._world_rank(peer), self.members)
            for parts in splits
            for peer in range(self.size)
            for operation, owner in ((distributed.irecv, peer), (distributed.isend, self.rank))
            if peer != self.rank and parts[owner].numel()
        ]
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


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads started here never take a core from a running one just because they woke up.

    Gloo's socket thread would otherwise displace the thread that holds the socket's lock, and then
    spin for the rest of its time slice: 4 ms for each exchange, when all cores are busy.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(PermissionError):  # a sandbox may forbid it, which only costs time
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _loopback() -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return name
    return "lo"
