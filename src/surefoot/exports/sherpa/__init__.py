"""Export a Zipformer for sherpa-onnx, offline or streaming, and check it in sherpa-onnx."""

from pathlib import Path
from typing import Any

import onnx

from surefoot.errors import InputError
from surefoot.exports.onnx_trace import quiet
from surefoot.exports.result import ExportResult
from surefoot.exports.sherpa import check, graphs
from surefoot.tasks.base import SHERPA
from surefoot.tasks.model_folder import SavedModel
from surefoot.tasks.speech.features.chunk_inputs import tail
from surefoot.tasks.speech.models.presets import Shape
from surefoot.tasks.vocab.files import SPACE


def write(saved: SavedModel, folder: Path, int8: bool = False) -> ExportResult:
    """Write the graphs of the head that `predict` uses, and `tokens.txt`."""
    if not saved.spec["shape"]:
        raise InputError(
            "The sherpa-onnx export is for a Zipformer, and this is not one. "
            "Use --format safetensors, or onnx for a CTC model."
        )
    arguments, shape = dict(saved.task_config.arguments), Shape(**saved.spec["shape"])
    is_ctc = (arguments.get("head") or arguments.get("loss", "ctc")) == "ctc"
    if not (is_ctc or shape.monotonic or arguments.get("max_symbols_per_frame") == 1):
        raise InputError(
            "This transducer may emit several tokens in a frame, and sherpa-onnx emits at most "
            "one. See what that costs, with eval --set options.max_symbols_per_frame=1, and then "
            "export with the same option."
        )
    model: Any = saved.load().eval()
    lead = SPACE * (saved.spec["vocabulary"]["kind"] == "words")
    names = [lead * bool(n) + one for n, one in enumerate(model.units.tokens)]
    (folder / check.TOKENS).write_text("".join(f"{t} {n}\n" for n, t in enumerate(names)), "utf-8")
    files = (graphs.write_ctc if is_ctc else graphs.write_transducer)(model, shape, folder)
    check.compare_tokens(model, folder, files, names)
    for name in files if int8 else ():
        _quantize(folder / name)
    check.run(model, folder, files)
    kind = "OnlineRecognizer" if shape.causal else "OfflineRecognizer"
    notes = [f"It is for sherpa-onnx's {kind}."]
    if shape.causal:
        notes.append(f"End each stream with {tail(model.chunks.size) / 100:g} s of silence.")
    about = {"task": "speech", "arguments": arguments, "spec": saved.spec | {SHERPA: True}}
    return ExportResult(about, notes)


def _quantize(graph: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    loaded = onnx.load(graph)
    del loaded.graph.value_info[:]  # the quantizer infers the shapes again, and finds conflicts
    # With a fixed chunk the positions fold into constants of four axes, which are not weights.
    weights = {one.name for one in loaded.graph.initializer if len(one.dims) == 2}
    others = [node.name for node in loaded.graph.node if weights.isdisjoint(node.input)]
    with quiet():
        quantize_dynamic(
            loaded,
            graph,
            ["MatMul"],
            per_channel=True,
            weight_type=QuantType.QUInt8,  # signed products saturate on x86 CPUs without VNNI
            nodes_to_exclude=others,
        )
