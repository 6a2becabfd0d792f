"""Reading a pickle of torch's without running it.

Nothing that a pickle names is imported. A tensor becomes a note of where its bytes are, and every
other class or function becomes a stand-in that takes any call and does nothing.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, ClassVar

ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz",
        2: "float16 bfloat16 int16 uint16",
        4: "float32 int32 uint32",
        8: "float64 int64 uint64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}
_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
}
# What the unpickler raises for bytes that are not a pickle is not limited to its own error.
UNREADABLE = (
    pickle.UnpicklingError,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


class StandIn(dict[Any, Any]):
    """It keeps items, since many of the classes that it stands for are dictionaries."""

    name: ClassVar[str] = ""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__()

    def __call__(self, *arguments: object, **keywords: object) -> "StandIn":
        return StandIn()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, _: object) -> None:
        return None

    append = extend = add = __setstate__


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str
    size: int
    """In bytes."""


@dataclass(frozen=True)
class StoredTensor:
    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def span(self) -> tuple[int, int]:
        """The start and the length of its bytes within the storage."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        size = ITEM_SIZES[self.dtype]
        return self.offset * size, (reach + 1) * size if all(self.shape) else 0


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, dtype: str = "") -> object:
    if dtype and dtype not in ITEM_SIZES:
        return _stand_in(f"_rebuild_{dtype}")()
    tensor = StoredTensor(storage, dtype or storage.dtype, offset, tuple(shape), tuple(strides))
    start, size = tensor.span()
    if min(start, *shape, *strides, 0) < 0 or (size and start + size > storage.size):
        raise pickle.UnpicklingError("a tensor reaches outside its storage")
    return tensor


def _stand_in(name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"name": name})


_BUILDERS: dict[tuple[str, str], Callable[..., object]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): lambda *a: _tensor(*a[:4]),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *a: _tensor(*a[:4]),
    ("torch._utils", "_rebuild_tensor_v3"): lambda *a: _tensor(a[0], a[1], a[2], a[3], a[6].name),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda build, _, arguments, __: build(*arguments),
}


class Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if build := _BUILDERS.get((module, name)):
            return lambda *arguments: build(*arguments)  # a pickle can set attributes on this
        return _stand_in(name)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] != "storage":  # the oldest format also notes each module's source
            return reference[1]
        _, kind, key, _, count = reference[:5]
        dtype = _STORAGES[kind.name.removesuffix("Storage")]
        storage = Storage(str(key), dtype, int(count) * ITEM_SIZES[dtype])
        self.storages[storage.key] = storage
        return storage
