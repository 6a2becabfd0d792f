"""Build `surefoot_runtime`, the wheel that runs an ONNX export without torch or Surefoot.

The wheel holds some of Surefoot's own modules, copied byte for byte under another package name.
So those modules must import each other with relative imports, and must not import torch.
"""

import base64
import hashlib
import zipfile
from collections.abc import Sequence
from pathlib import Path

import surefoot

NAME = "surefoot_runtime"
MODULES = (
    "errors.py",
    "exports/runtime/__init__.py",
    "exports/runtime/pipeline.py",
    "tasks/onnx_session.py",
    "tasks/speech/audio/clip.py",
    "tasks/speech/audio/decode.py",
    "tasks/speech/audio/ffmpeg.py",
    "tasks/speech/audio/integrity.py",
    "tasks/speech/audio/mix.py",
    "tasks/speech/audio/piped.py",
    "tasks/speech/audio/segment.py",
    "tasks/speech/features/windowing.py",
    "tasks/speech/models/presets.py",
    "tasks/speech/onnx/runtime.py",
    "tasks/speech/search/base.py",
    "tasks/speech/search/ctc.py",
    "tasks/speech/text/alignment.py",
    "tasks/speech/text/tokenizer.py",
    "tasks/tagging/metrics.py",
    "tasks/tagging/models/confidence.py",
    "tasks/tagging/models/viterbi.py",
    "tasks/tagging/onnx/runtime.py",
    "tasks/tagging/predictor.py",
    "tasks/tagging/schemes.py",
    "tasks/tagging/text/characters.py",
    "tasks/tagging/text/hash_features.py",
    "tasks/tagging/text/subwords.py",
    "tasks/tagging/text/tokenizer.py",
    "tasks/tagging/text/words.py",
    "tasks/tagging/vectors/table.py",
)
"""`exports/runtime/` and all that it imports. tests/exports/test_wheel.py checks this list."""
_REPLACEMENTS = {"utils/numba_kernels.py": "exports/runtime/optional_numba.py"}
"""Paths in the wheel that are filled from another source file."""
_INIT = b'''"""Run a model that Surefoot exported."""

from .exports.runtime import BadExample, InputError, Model, load

__all__ = ["BadExample", "InputError", "Model", "load"]
'''
_SOURCE = Path(surefoot.__file__).parent
_ENTRY_POINTS = f"""[spacy_factories]
surefoot_ner = {NAME}.exports.runtime.pipeline:make_component

[spacy_tokenizers]
surefoot.Tokenizer.v1 = {NAME}.exports.runtime.pipeline:make_tokenizer
"""
_METADATA = f"""Metadata-Version: 2.1
Name: {NAME}
Version: {surefoot.__version__}
Summary: Runs the models that Surefoot exports.
License: Apache-2.0
Requires-Python: >=3.11
Requires-Dist: numpy>=1.26
Requires-Dist: onnxruntime>=1.20
"""
_WHEEL = "Wheel-Version: 1.0\nGenerator: surefoot\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write(folder: Path, requirements: Sequence[str]) -> None:
    """Write the wheel, which is the same for every model, and this model's requirements.txt."""
    stem = f"{NAME}-{surefoot.__version__}"
    info = {"METADATA": _METADATA, "WHEEL": _WHEEL, "entry_points.txt": _ENTRY_POINTS}
    files = _package() | {f"{stem}.dist-info/{name}": text.encode() for name, text in info.items()}
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*map(_record_line, files, files.values()), f"{record},,\n"]).encode()
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # a fixed date, so that the bytes are reproducible
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    lines = "".join(f"{one}\n" for one in ["onnxruntime>=1.20", *requirements])
    (folder / "requirements.txt").write_text(lines, encoding="utf-8")


def _package() -> dict[str, bytes]:
    """Read the modules and their packages' `__init__.py` files, keyed by path in the wheel."""
    modules = {*MODULES, *_REPLACEMENTS}
    inits = {(up / "__init__.py").as_posix() for name in modules for up in Path(name).parents}
    files = {
        name: (_SOURCE / _REPLACEMENTS.get(name, name)).read_bytes() for name in modules | inits
    }
    files["__init__.py"] = _INIT
    return {f"{NAME}/{name}": files[name] for name in sorted(files)}


def _record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"{name},sha256={digest.decode().rstrip('=')},{len(content)}\n"
