"""Putting the guard's parts into a Lightning trainer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import lightning.pytorch as pl

from surefoot.integrations.hosted import checked
from surefoot.integrations.indices import noting
from surefoot.integrations.lightning import limits
from surefoot.integrations.lightning.loop import GuardedOptimization
from surefoot.integrations.lightning.plugin import GuardedPrecision


class Trainer(pl.Trainer):
    """It takes the arguments of `lightning.Trainer`, and `guard`, a mapping of options."""

    def __init__(self, *, guard: Mapping[str, Any] | None = None, **arguments: Any) -> None:
        options = checked(guard)
        limits.check_strategy(arguments.get("strategy", "auto"))
        half = str(arguments.get("precision")) in ("16", "16-mixed")
        if half:  # or on a CPU, Lightning would take bf16 in its place
            del arguments["precision"]
        super().__init__(**arguments)
        limits.check_strategy(self.strategy)
        limits.check_precision(self.precision_plugin)
        self._plugin = GuardedPrecision("16-mixed" if half else self.precision, options)
        self.strategy.precision_plugin = self._plugin
        self.fit_loop.epoch_loop.automatic_optimization = GuardedOptimization(self, self._plugin)
        process = partial(_process_loader, self, self.strategy.process_dataloader)
        self.strategy.process_dataloader = process  # type: ignore[method-assign]

    @property
    def bad_examples(self) -> Mapping[int | str, str]:
        """The reason for each dataset index that a step has left out."""
        return dict(self._plugin.state_dict().get("bad_examples", ()))

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._plugin.verify()
        super().save_checkpoint(*args, **kwargs)


def _process_loader(trainer: Trainer, process: Callable[[Any], Any], loader: Any) -> Any:
    return noting(process(loader)) if trainer.training else process(loader)
