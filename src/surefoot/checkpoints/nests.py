"""State dictionaries as safetensors and JSON, with no pickle."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def pack(nest: Any) -> tuple[Any, dict[str, Tensor]]:
    """Split nested state into JSON and named tensors. A tensor in two places is stored once."""
    tensors: dict[str, Tensor] = {}
    names: dict[object, str] = {}
    storages: set[int] = set()

    def walk(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Tensor):
            view = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if view not in names:
                storage = value.untyped_storage().data_ptr()
                own = value.clone() if storage in storages else value
                names[view], tensors[".".join(path)] = ".".join(path), own.cpu().contiguous()
                storages.add(storage)
            return {"tensor": names[view]}
        if isinstance(value, Mapping):  # as pairs, because an optimizer's keys are numbers
            return {"dict": [[key, walk(item, (*path, str(key)))] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [walk(item, (*path, str(place))) for place, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"Cannot store {'.'.join(path)}, a {type(value).__name__}, without pickle.")

    return walk(nest, ()), tensors


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    match packed:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {key: unpack(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(unpack(item, tensors) for item in items)
        case {"float": spelled}:
            return float(spelled)
        case list():
            return [unpack(item, tensors) for item in packed]
    return packed
