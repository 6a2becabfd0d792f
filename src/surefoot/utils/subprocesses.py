"""A pool of subprocesses that never outlive their parent, and the signals that stop a run.

Each subprocess is a new interpreter that exchanges pickles over its standard pipes. Unlike
`multiprocessing`, it does not import the caller's script again, so `surefoot.train` needs no
`__main__` guard.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from surefoot.errors import BadExample, GaveUp, SurefootError
from surefoot.utils import streams
from surefoot.utils.oom import is_oom
from surefoot.utils.resources import keep_pandas_unloaded

T = TypeVar("T")
R = TypeVar("R")

# A terminal's hang-up, and the signals that schedulers send to warn of a limit.
_WARNING_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
    if hasattr(signal, name)
]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_WARNING_SIGNALS)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_TUNING = {
    # By default glibc returns a step's tensors to the system and faults them in again on the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # Small blocks that glibc caches fragment the gaps that tensors need, and the heap grows.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    # Data is read in bursts, and Arrow's allocator would keep what each burst needed.
    "MIMALLOC_PURGE_DELAY": "0",
    # OpenMP threads that spin while they wait slow everything down on a busy machine.
    "GOMP_SPINCOUNT": "3000",
    # torch prints a native stack for each broken connection. The heartbeat names the real cause.
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


class SubprocessError(RuntimeError):
    """An unexpected exception in a subprocess. The message is its traceback."""


class ProcessLost(GaveUp):
    """A subprocess died, or ran out of memory at a point where it could not recover."""

    def __init__(self, cause: str, killed: bool = False, out_of_memory: bool = False) -> None:
        super().__init__(cause, killed, out_of_memory)
        self.cause, self.killed, self.out_of_memory = cause, killed, out_of_memory
        self.index = 0
        """The index in its pool of the subprocess that died or reported the loss."""

    def __str__(self) -> str:
        advice = " Free some memory, or use fewer --workers." * (self.killed or self.out_of_memory)
        return f"{self.cause}.{advice}"


class PeerLost(ProcessLost):
    """The subprocess itself is alive, and reports that it has lost a process that it needs."""


class Message(NamedTuple):
    """What a subprocess sent: a note from `Parent.send`, or its function's result or error."""

    process_index: int
    kind: Literal["note", "result", "error", "died"]
    body: Any


class ProcessPool:
    """Up to `size` subprocesses of `threads` threads each. Each starts when first given work."""

    _observers: ClassVar[list[Callable[[list[int]], None]]] = []

    def __init__(
        self, size: int, threads: int = 1, name: Callable[[int], str] = "Worker {}".format
    ) -> None:
        self.size, self._name = size, name
        self._environment = {
            **_TUNING,
            **os.environ,
            **dict.fromkeys(_THREAD_LIMITS, str(threads)),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._messages: queue.SimpleQueue[tuple[object, Message]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for observe in self._observers:
            observe(self.pids)
        for process in self._processes.values():
            process.kill()
        for index in list(self._processes):
            self.kill(index)

    @classmethod
    @contextmanager
    def observed(cls, observe: Callable[[list[int]], None]) -> Iterator[None]:
        """Within the block, call `observe` with each pool's process ids just before it exits."""
        cls._observers.append(observe)
        try:
            yield
        finally:
            cls._observers.remove(observe)

    def kill(self, index: int) -> None:
        """Kill a subprocess and drop its unread messages. The next `call` starts another."""
        process = self._processes.pop(index)
        process.kill()
        process.wait()
        assert process.stdin
        with suppress(OSError):  # work that it had not read yet
            process.stdin.close()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes.values()]

    def call(self, index: int, function: Callable[..., object], *arguments: object) -> None:
        """Run `function(*arguments)` in one subprocess. The result arrives through `receive`."""
        if index not in self._processes:
            self._start(index)
        # Pickled separately, so that a failure to import it is reported like any other error.
        self._send(index, "call", pickle.dumps((function, arguments)))

    def proceed(self, index: int) -> None:
        """Wake a subprocess that is in `Parent.wait`."""
        self._send(index, "proceed", None)

    def request_stop(self, number: int) -> None:
        """Set `Parent.stop_signal` in every subprocess."""
        for index in self._processes:
            self._send(index, "stop", number)

    def receive(self, timeout: float | None = None) -> Message | None:
        """Return the next note or result, or None if there is none within `timeout`.

        This is where a dead worker is noticed: it raises `ProcessLost`. An exception in a
        subprocess is also raised here.
        """
        try:
            sender, message = self._messages.get(timeout=timeout)
        except queue.Empty:
            return None
        if sender is not self._processes.get(message.process_index):
            return None
        if message.kind == "died":
            raise self._describe_death(message.process_index)
        if message.kind == "error":
            if isinstance(message.body, SubprocessError):
                self._raise_if_one_died()
            if isinstance(message.body, ProcessLost):
                message.body.index = message.process_index
            raise message.body
        return message

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Apply `function` in parallel and yield the results in order, reading few items ahead."""
        remaining, exhausted = iter(items), False
        busy: dict[int, int] = {}
        done: dict[int, R] = {}
        submitted = yielded = 0
        while busy or done or not exhausted:
            idle = [index for index in range(self.size) if index not in busy]
            if idle and not exhausted and submitted - yielded < 2 * self.size:
                try:
                    item = next(remaining)
                except StopIteration:
                    exhausted = True
                    continue
                self.call(idle[0], function, item)
                busy[idle[0]], submitted = submitted, submitted + 1
            elif yielded in done:
                yield done.pop(yielded)
                yielded += 1
            elif (message := self.receive()) and message.kind == "result":
                done[busy.pop(message.process_index)] = message.body

    def _start(self, index: int) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        with _signals_blocked():  # the child inherits the mask, and unblocks once it has handlers
            process = self._processes[index] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
            )
            threading.Thread(target=self._listen, args=(index, process), daemon=True).start()

    def _listen(self, index: int, process: "subprocess.Popen[bytes]") -> None:
        """Queue the messages of one subprocess. The end of its pipe means that it has died."""
        assert process.stdout
        last = Message(index, "died", None)
        try:
            with process.stdout as pipe:
                for kind, body in _unpickle(pipe):
                    self._messages.put((process, Message(index, kind, body)))
        except Exception:  # noqa: BLE001 (`receive` raises it)
            last = Message(index, "error", SubprocessError(traceback.format_exc()))
        self._messages.put((process, last))

    def _send(self, index: int, kind: Literal["call", "proceed", "stop"], body: object) -> None:
        pipe = self._processes[index].stdin
        assert pipe
        try:
            pickle.dump((kind, body), pipe)
            pipe.flush()
        except OSError:  # on Windows a broken pipe is EINVAL
            raise self._describe_death(index) from None

    def _raise_if_one_died(self) -> None:
        """Report a death in preference to the connection errors that it causes in the peers."""
        for index, process in self._processes.items():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
                raise self._describe_death(index)

    def _describe_death(self, index: int) -> ProcessLost:
        status = self._processes[index].wait()
        cause = f"ended with status {status}"
        if status < 0:
            names = {one.value: one.name for one in signal.Signals}  # real-time ones have none
            cause = f"was killed by {names.get(-status, f'signal {-status}')}"
        lost = ProcessLost(f"{self._name(index)} {cause}", killed=status == -9)
        lost.index = index
        return lost


class Parent:
    """A subprocess's connection to the process that started it."""

    stop_signal = 0
    """The signal that asked this subprocess to stop, or 0."""
    _pipe: IO[bytes]
    _send_lock = threading.Lock()
    _inbox: "queue.SimpleQueue[Any]" = queue.SimpleQueue()

    @classmethod
    def send(cls, body: object, kind: Literal["note", "result", "error"] = "note") -> None:
        """Send a message to the parent's `ProcessPool.receive`. Any thread may call it."""
        with cls._send_lock:
            cls._pipe.write(pickle.dumps((kind, body)))
            cls._pipe.flush()

    @classmethod
    def wait(cls) -> Any:
        """Block until the parent calls `ProcessPool.proceed` or `ProcessPool.call`."""
        return cls._inbox.get()

    @classmethod
    def _listen(cls, pipe: IO[bytes]) -> None:
        for kind, body in _unpickle(pipe):
            if kind == "stop":
                cls.stop_signal = body
            else:
                cls._inbox.put(body)
        os._exit(1)  # the parent has died, and its lock on the run folder is released


def serve() -> None:
    """The main function of a subprocess: run each function that the parent sends."""
    for number in _signals_to_handle():
        signal.signal(number, _Handler(lambda number: setattr(Parent, "stop_signal", number)))
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    streams.protect(escapes=False)  # a task's own progress bars need theirs
    commands, Parent._pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a task prints must not reach the pipe
    sys.stdout = sys.stderr
    threading.Thread(target=Parent._listen, args=(commands,), daemon=True).start()
    keep_pandas_unloaded()
    while True:
        try:
            function, arguments = pickle.loads(Parent.wait())
            Parent.send(function(*arguments), "result")
        except Exception as error:  # noqa: BLE001 (the parent raises it)
            Parent.send(error_for_parent(error), "error")


def error_for_parent(error: Exception) -> Exception:
    """Convert the exception that is being handled into the one that the parent should raise."""
    if is_oom(error):
        return ProcessLost("A worker ran out of memory", out_of_memory=True)
    if isinstance(error, SurefootError | OSError):
        return _picklable(error)
    return SubprocessError(traceback.format_exc())


def _picklable(error: Exception) -> Exception:
    """Convert an error to its nearest Surefoot or built-in class. A task's may not unpickle."""
    kind = next(
        k for k in type(error).__mro__ if k.__module__.startswith(("surefoot.", "builtins"))
    )
    if kind is not type(error):
        error = kind("task", str(error)) if kind is BadExample else kind(str(error))
    error.add_note(traceback.format_exc())
    return error


def _unpickle(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):  # the other side ended, perhaps mid-message
        while True:
            yield pickle.load(pipe)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@dataclass(frozen=True)
class _Handler:
    """A signal handler that this module installed, as opposed to one of the user's."""

    handle: Callable[[int], None]

    def __call__(self, number: int, _: object) -> None:
        self.handle(number)


def _signals_to_handle() -> list[signal.Signals]:
    """Return the stop signals, except warnings that are ignored (`nohup`) or handled elsewhere."""
    return [
        number
        for number in STOP_SIGNALS
        if number not in _WARNING_SIGNALS
        or (handler := signal.getsignal(number)) == signal.SIG_DFL
        or isinstance(handler, _Handler)
    ]


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `handler(number)` on `STOP_SIGNALS`. Only works in the main thread."""
    numbers = _signals_to_handle() if threading.current_thread() is threading.main_thread() else ()
    before = {n: signal.signal(n, _Handler(handler)) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
