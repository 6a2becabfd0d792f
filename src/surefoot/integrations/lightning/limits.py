"""The Lightning set-ups that cannot be guarded, each with its way out."""

import inspect
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities.model_helpers import is_overridden

from surefoot.integrations.hosted import refusal

_USE_DDP = 'Use strategy="ddp", or keep lightning.Trainer for this run.'
_USE_THE_GUARD = "Keep lightning.Trainer, and call surefoot.Guard.step in training_step."
_SHARDED = {"deepspeed": "DeepSpeed", "fsdp": "FSDP", "xla": "XLA"}


def check_strategy(strategy: str | strategies.Strategy) -> None:
    """A name is checked before Lightning builds it, which would first ask for its packages."""
    if isinstance(strategy, str):
        names, known = [strategy], True
    else:
        names = [kind.__name__ for kind in type(strategy).__mro__]
        known = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    for key, title in _SHARDED.items():
        if any(key in name.lower() for name in names):
            raise refusal(f"{title}, under which no rank can run a batch again alone", _USE_DDP)
    if not known:
        raise refusal(names[0], _USE_DDP)
    if getattr(strategy, "_model_averaging_period", None):
        raise refusal("post-local SGD", "Leave out model_averaging_period.")


def check_precision(plugin: Precision) -> None:
    if type(plugin) not in (Precision, MixedPrecision):
        raise refusal(
            f"precision {plugin.precision!r} by {type(plugin).__name__}",
            'Set precision to "32-true", "bf16-mixed" or "16-mixed".',
        )


def check_fit(module: pl.LightningModule, optimizers: list[Any]) -> None:
    if not module.automatic_optimization:
        raise refusal("manual optimization, where training_step owns the step", _USE_THE_GUARD)
    if is_overridden("backward", module):
        raise refusal("a module with its own backward()", "Remove it, or keep lightning.Trainer.")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise refusal("a training_step that fetches its own batches", "Have it take the batch.")
    for optimizer in optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise refusal(
                f"{type(optimizer).__name__}, which runs the batch again itself",
                "Choose another optimizer, or keep lightning.Trainer.",
            )
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.BatchSizeFinder | callbacks.LearningRateFinder):
            raise refusal(
                f"{type(callback).__name__}, which looks for the failures that the guard cures",
                "Tune with lightning.Trainer first.",
            )
