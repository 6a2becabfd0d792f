"""How far each module's values are from the end of fp16's range."""

import math
from typing import Any

import torch

from surefoot.errors import InputError
from surefoot.fp16.samples import Inputs
from surefoot.fp16.subjects import Subject
from surefoot.guard.tracing import watching
from surefoot.tasks.seq2seq.rescaling import LARGEST, MARGIN

_MASKS_FROM = 1e9  # attention masks are this large on purpose


def audit(subject: Subject) -> dict[str, Any]:
    modules = ranked(subject.network, subject.inputs)
    least = modules[0]["headroom"]
    return {
        "model": subject.name,
        "examples": len(subject.inputs),
        "verdict": "overflows" if least < 1 else "tight" if least < MARGIN else "fits",
        "peak": modules[0]["peak"],
        "keep_in_fp32": origins(modules, MARGIN),
        "modules": modules,
        "notes": subject.notes,
    }


def ranked(network: Any, inputs: list[Inputs]) -> list[dict[str, Any]]:
    """In fp32, least headroom first. A module is judged by its output, products and weights."""
    for name, parameter in network.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(f"{name} is not finite even in fp32. Use an earlier checkpoint.")
    with torch.no_grad(), watching(network, masks_from=_MASKS_FROM) as readings:
        for one in inputs:
            network(**one)
    found: dict[tuple[str, str], float] = {}
    for (module, place, _), reading in readings.items():
        found[module, place] = max(found.get((module, place), 0), reading.peak)
    for name, parameter in network.named_parameters():
        key = name.rpartition(".")[0], "weights"
        found[key] = max(
            found.get(key, 0), float(parameter.abs().max()) if parameter.numel() else 0
        )
    modules = []
    for module in dict.fromkeys(module for module, _ in found if module):
        peaks = {one: found.get((module, one), 0) for one in ("output", "inside", "weights")}
        where = max(peaks, key=peaks.__getitem__)
        peak, taken = peaks[where], found.get((module, "input"), 0)
        about = {"headroom": LARGEST / peak if peak else math.inf, "place": where, "input": taken}
        modules.append({"module": module, "peak": peak, **about})
    return sorted(modules, key=lambda one: (one["headroom"], -one["module"].count(".")))


def origins(modules: list[dict[str, Any]], margin: float) -> list[str]:
    """The innermost modules that make values with less headroom, and not only pass them on."""
    tight = [one for one in modules if one["headroom"] < margin]
    made = [o["module"] for o in tight if o["place"] != "output" or o["input"] * margin <= LARGEST]
    inner = [name for name in made if not any(other.startswith(f"{name}.") for other in made)]
    return inner or [one["module"] for one in tight[:1]]
