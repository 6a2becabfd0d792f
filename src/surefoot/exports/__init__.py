"""Export a trained model to formats that other tools load.

`exporting.py` is the entry point. To add a format, name it in `Format`, and in `_TARGETS` and
`_writer_for` there.
"""

from typing import Literal

Format = Literal["safetensors", "onnx", "spacy", "ctranslate2", "sherpa-onnx"]
ExportDtype = Literal["fp32", "bf16", "fp16", "int8"]
