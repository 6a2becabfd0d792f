"""A trained model in the formats that other tools load."""

from typing import Literal

Format = Literal["safetensors", "onnx", "spacy", "ctranslate2"]
