"""Making sure that the memory of a failed pass can be used again, on a CPU under a limit.

glibc puts tensors of up to 32 MB in its heap. A pass that fills the heap to the limit leaves it
full of gaps, which still count against the limit, and of which none holds a large tensor.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_SMALL, _USUAL = 1 << 20, 32 << 20


@contextmanager
def unfragmented(limited: bool) -> Iterator[None]:
    """Give each tensor its own mapping. That is slower, so it is only done under a limit."""
    if platform.libc_ver()[0] != "glibc" or not (limited or _has_a_limit()):
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _SMALL)
    try:
        yield
    finally:  # glibc no longer adapts them, so they go to where it would have ended
        mallopt(_MMAP_THRESHOLD, _USUAL)
        mallopt(_TRIM_THRESHOLD, 2 * _USUAL)


def _has_a_limit() -> bool:
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return any(limit != resource.RLIM_INFINITY for limit in limits)
