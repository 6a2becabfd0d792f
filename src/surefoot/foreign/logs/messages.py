"""Messages of PyTorch, launchers, shells and trainers that name a fault outright."""

import re

from surefoot.foreign.logs.series import Code, Confidence, Line, Log

_MESSAGES: list[tuple[Code, Confidence, str]] = [
    (
        "out-of-memory",
        "certain",
        r"(?:CUDA|HIP|MPS backend|CUDA error:) out of memory|OutOfMemoryError|\bMemoryError\b"
        r"|DefaultCPUAllocator: (?:can't|not enough)|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED"
        r"|[Oo]ut of memory: Kill|oom[-_]kill|OOMKilled|No executable batch size found",
    ),
    (
        "killed",
        "certain",
        r"(?:with|by|[Ss]ignal:?|died with <Signals\.) ?(?:signal:? |9 \()?(?:SIGKILL|Killed)"
        r"|^Killed\s*$|\d Killed\s|: task \d+: Killed|exit ?(?:code|status)\s*:?\s*(?:-9|137)\b"
        r"|CANCELLED AT .* DUE TO",
    ),
    (
        "loss-scale-collapse",
        "certain",
        r"[Gg]rad[_ ]scale is (?:too )?small|loss scale already at min",
    ),
    ("forward-overflow", "likely", r"Whitening: name=(?P<module>[\w.]+),.* metric=(?:nan|inf)"),
    ("forward-overflow", "likely", r"The sum of (?P<module>[\w.]+?)\.output\S* is not finite"),
    ("forward-overflow", "likely", r"^Detected inf/nan during batch_number"),
]
_PATTERNS = [(code, confidence, re.compile(text)) for code, confidence, text in _MESSAGES]
_HALF = re.compile(r"""\b(?:use_)?fp16['"]?\s*[:=]\s*(True|False)|Using (16)bit Automatic Mixed""")


def notice(log: Log, line: Line) -> None:
    for code, confidence, pattern in _PATTERNS:
        if match := pattern.search(line.text):
            log.note(code, confidence, line, match.groupdict().get("module"))
            return
    if match := _HALF.search(line.text):
        log.half = match[1] != "False"
