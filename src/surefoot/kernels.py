"""The one way in which Surefoot compiles a CPU kernel."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])

# Reordered sums let loops vectorise. The flags that assume finite numbers stay off: a NaN must
# come out of a kernel as a NaN.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel(function: F) -> F:
    """Compile `function` on first use and keep the machine code on disk."""
    options = numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
    return cast(F, options(function))
