"""The cores and memory that this process may use, taking container limits into account."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_PER_PROCESS = 480_000_000
_TICK, _LONGEST_TICK = 0.25, 2.0


def cores() -> int:
    """Return the number of physical cores, within the affinity mask and the CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [allowed or 1, psutil.cpu_count(logical=False) or allowed or 1]
    for folder in _control_groups("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():  # no quota is "max" or "-1"
            limits.append(max(1, int(words[0]) // int(words[1])))
    return min(limits)


def threads(processes: int = 1) -> int:
    """Return the threads per process: an equal share of the cores, at most OMP_NUM_THREADS."""
    asked = os.getenv("OMP_NUM_THREADS", "").partition(",")[0].strip()  # one per nesting level
    share = max(1, cores() // processes)
    return min(share, int(asked) or share) if asked.isdecimal() else share


def is_pinned() -> bool:
    """Return whether this process is restricted to some of the machine's cores."""
    return hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)


def memory() -> int:
    """Return the bytes of memory, within the container's limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _control_groups("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def usable_memory() -> int:
    """Return the bytes that this process holds, plus those that are available."""
    return int(psutil.Process().memory_info().rss + psutil.virtual_memory().available)


def peak_memory() -> int:
    """Return this process's peak resident memory, in bytes."""
    if peak := _high_water_mark("self"):  # unlike rusage, not inherited from the parent
        return peak
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def max_processes(limit: int | None = None) -> int:
    """Return how many processes with torch loaded there are cores and memory for."""
    return max(1, min(threads(), (limit or memory()) // _MEMORY_PER_PROCESS))


def oom_kills() -> int:
    """Return the kernel's count of OOM kills in this container, or on this machine."""
    files = [
        f / n for f in _control_groups("memory") for n in ("memory.events", "memory.oom_control")
    ]
    for words in map(_words, [*files, Path("/proc/vmstat")]):
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return 0


def memory_in_use(pids: list[int]) -> int:
    """Return the bytes that the processes hold. Shared pages count once, if the OS can tell."""
    total = 0
    for pid in pids:
        try:
            process = psutil.Process(pid)
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
        except psutil.NoSuchProcess:  # it has ended, and holds nothing
            continue
    return total


def peak_memory_of(pids: list[int]) -> int:
    """Sum the peak memory of this process and of `pids`, counting their shared code once."""
    peaks, shared = [peak_memory()], [getattr(psutil.Process().memory_info(), "shared", 0)]
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            now = psutil.Process(pid).memory_info()
            peaks.append(_high_water_mark(pid) or getattr(now, "peak_wset", now.rss))
            shared.append(getattr(now, "shared", 0))
    return sum(peaks) - sum(shared) + max(shared)


def _high_water_mark(pid: int | str) -> int:
    with suppress(OSError, ValueError):  # it has ended, or this is not Linux
        words = _words(Path(f"/proc/{pid}/status"))
        return int(words[words.index("VmHWM:") + 1]) * 1024
    return 0


def awake_seconds() -> float:
    """Read a clock that stops while the process is suspended, as by Ctrl-Z or Slurm."""
    return _awake_clock().read()


class _AwakeClock:
    def __init__(self) -> None:
        self._seconds, self._last, self._lock = 0.0, time.monotonic(), threading.Lock()
        threading.Thread(target=self._tick, daemon=True).start()

    def read(self) -> float:
        with self._lock:
            before, self._last = self._last, time.monotonic()
            self._seconds += min(self._last - before, _LONGEST_TICK)
            return self._seconds

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            self.read()


_awake_clock = cache(_AwakeClock)


def has_gpu_driver() -> bool:
    """Return whether the CUDA driver is installed, without the cost of importing torch."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors. Any of them may set a limit."""
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inside = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (inside, *inside.parents))


def _words(path: Path) -> list[str]:
    """Return a file's words, if it is readable. Process and cgroup names may be any bytes."""
    return os.fsdecode(path.read_bytes()).split() if os.access(path, os.R_OK) else []


def keep_pandas_unloaded() -> None:
    """Stop pyarrow from importing pandas unasked, which costs a process 35 MB and half a second.

    pyarrow looks for it once, at its first array, and again only in `to_pandas`. Call this only in
    Surefoot's own processes.
    """
    import pyarrow

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
