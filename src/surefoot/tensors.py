"""Devices, and nests of tensors."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import InputError


def pick_device(name: str, rank: int = 0) -> torch.device:
    """`auto`, `cpu` or `cuda` as a device. Each rank takes its own GPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if rank >= torch.cuda.device_count():
        raise InputError(
            f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs. "
            "Set device to cpu, or use one worker for each GPU."
        )
    torch.cuda.set_device(rank)
    return torch.device("cuda", rank)


def to_device(nest: Any, device: torch.device) -> Any:
    """Move every tensor in tuples, lists and mappings."""
    if device.type == "cpu":
        return nest
    if isinstance(nest, Tensor):
        return nest.to(device, non_blocking=True)
    if isinstance(nest, Mapping):
        return {key: to_device(value, device) for key, value in nest.items()}
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))(to_device(value, device) for value in nest)
    return nest


def digest(state: Mapping[str, Tensor]) -> str:
    """SHA-256 of names and bytes: equal only if the weights are bit-identical."""
    total = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        total.update(name.encode())
        total.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
