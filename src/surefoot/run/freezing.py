"""`model.freeze`: keeping the weights of named layers as they are."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from surefoot.errors import InputError, did_you_mean, listed
from surefoot.events import Event, notice


def freeze(model: nn.Module, patterns: Sequence[str] | None) -> list[Event]:
    """Freeze the parameters that the patterns name, and return a notice of what that did.

    A weight that is tied to a layer outside the named part stays trainable, unless the pattern
    names that weight's own layer.
    """
    if not patterns:
        return []
    names = defaultdict[nn.Parameter, list[str]](list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    for pattern in patterns:
        if not any(_is_within(name, [pattern]) for some in names.values() for name in some):
            raise InputError(
                f"model.freeze has {pattern}, which names no layer. {_hint(model, pattern)}"
            )
    tied = []
    for parameter, aliases in names.items():
        within = [name for name in aliases if _is_within(name, patterns)]
        if within == aliases or any(_is_named(name, patterns) for name in within):
            parameter.requires_grad_(False)
        elif parameter.requires_grad:
            tied += within[:1]
    trained = sum(parameter.numel() for parameter in names if parameter.requires_grad)
    if not trained:
        raise InputError("model.freeze leaves no weight to train. Name fewer layers.")
    total = sum(parameter.numel() for parameter in names)
    message = f"With {listed(list(patterns))} frozen, {trained:,} of {total:,} parameters train."
    if tied:
        message += (
            f" {listed(tied)} still trains, as it is tied to a layer that is not frozen. "
            "To freeze both, name it too."
        )
    return [notice("frozen", message)]


def _is_within(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _is_named(name: str, patterns: Sequence[str]) -> bool:
    """Return whether a pattern ends at this parameter or its layer, and not in a wildcard."""
    ends = name, name.rpartition(".")[0]
    exact = (pattern for pattern in patterns if not pattern.endswith("*"))
    return any(fnmatchcase(f".{end}", f"*.{pattern}") for pattern in exact for end in ends)


def _hint(model: nn.Module, pattern: str) -> str:
    depth, choices = pattern.count(".") + 1, dict[str, None]()
    for name, _ in model.named_parameters(remove_duplicate=False):
        parts = name.split(".")
        for start in range(len(parts) - depth + 1):
            if not parts[start].isdigit():
                choices[".".join(parts[start : start + depth])] = None
    return did_you_mean(pattern, list(choices))
