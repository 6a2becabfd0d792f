"""One training batch under automatic optimization, with the guard running `training_step`.

Lightning has no public hook that can run a batch twice, so this extends one private class.
"""

import math
from collections import OrderedDict
from functools import partial
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from lightning.pytorch.loops.optimization import automatic
from lightning.pytorch.utilities.memory import recursive_detach
from torch import Tensor

from surefoot.guard.examples import Members
from surefoot.integrations.batches import Batch, summed, usual_weight
from surefoot.integrations.hosted import HostedGuard
from surefoot.integrations.indices import NotingLoader, Source
from surefoot.integrations.lightning.plugin import GuardedPrecision
from surefoot.integrations.lightning.records import Record, drop_unshared, joined
from surefoot.protocols import Loss


class _Passes(dict[bytes, Record]):
    """The latest pass over each set of a batch's rows."""

    announced = False
    """Whether `on_before_backward` has been called for the batch."""

    def over(self, pieces: list[Members]) -> Record:
        return joined([self[_key(members)] for members in pieces])


class GuardedOptimization(automatic._AutomaticOptimization):
    def __init__(self, trainer: pl.Trainer, plugin: GuardedPrecision) -> None:
        super().__init__(trainer)
        self._plugin = plugin
        self._step: list[tuple[Batch, _Passes]] = []

    def run(self, optimizer: Any, batch_idx: int, kwargs: OrderedDict[str, Any]) -> Any:
        outputs = super().run(optimizer, batch_idx, kwargs)
        trainer = self.trainer
        if trainer.is_last_batch or trainer.global_step == trainer.max_steps:
            self._plugin.verify()
        return outputs

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> automatic.Closure:
        return _Closure(partial(self._advance, kwargs, optimizer, batch_idx))

    def _advance(self, kwargs: Any, optimizer: Any, batch_idx: int) -> automatic.ClosureResult:
        plugin, guard, module = self._plugin, self._plugin.guard, self.trainer.lightning_module
        assert guard
        if zero_grad := self._make_zero_grad_fn(batch_idx, optimizer):
            zero_grad()
        if zero_grad or not guard.accumulating:
            guard.discard()
            self._step = []
        passes, later = _Passes(), {name: kwargs[name] for name in kwargs if name != "batch"}
        run = partial(self._run, later, passes)
        batch = Batch(kwargs["batch"], run, self._source(), plugin.options.get("split"))
        guard.add(batch)
        self._step.append((batch, passes))
        if self.trainer.fit_loop._should_accumulate():
            record = passes.over(guard.pieces_of(batch))
        else:
            record = self._settle(guard)
        outputs = dict(record.outputs)
        if (loss := outputs.pop("loss", None)) is not None:
            loss = plugin.post_backward(loss, module) / self.trainer.accumulate_grad_batches
        return automatic.ClosureResult(loss, extra=outputs)

    def _settle(self, guard: HostedGuard) -> Record:
        """Finish the step's gradient and log each of its batches. Returns the last one's record."""
        step, self._step, events = self._step, [], guard.reporter.events
        first = [passes.over(guard.pieces_of(batch)) for batch, passes in step]
        self._plugin.applied = guard.apply().applied
        if self._plugin.applied:
            records = [passes.over(guard.pieces_of(batch)) for batch, passes in step]
        else:  # a spike is shown as it was, but a NaN would stay in the epoch's means
            records = [record if _is_finite(record) else Record(0) for record in first]
        if guard.reporter.events > events or not self._plugin.applied:  # as on every rank
            drop_unshared(records, guard.group)
        for record in records:
            record.replay(self.trainer.lightning_module)
        for _, passes in step:  # the guard may keep a batch for some steps
            passes.clear()
        return records[-1]

    def _run(self, later: dict[str, Any], passes: _Passes, piece: Any, rows: Members) -> Loss:
        module, weigh = self.trainer.lightning_module, self._plugin.options.get("weight")
        weight = float(weigh(piece)) if weigh else usual_weight(piece, len(rows))
        record, hook = Record(len(np.unique(rows)), weight), module._current_fx_name
        try:
            with record.capturing(module):
                result = self._training_step(OrderedDict(batch=piece, **later))
        finally:
            module._current_fx_name = hook
        passes[_key(rows)] = record
        if result.closure_loss is None:
            return summed(None, 0)
        if not passes.announced:
            passes.announced = True
            self._plugin.pre_backward(result.closure_loss, module)
        mean = result.closure_loss * self.trainer.accumulate_grad_batches
        record.outputs = recursive_detach({"loss": mean, **result.extra})
        return summed(mean, weight)

    def _source(self) -> Source | None:
        loader = self.trainer.train_dataloader
        if not isinstance(loader, NotingLoader) or not loader.sources:
            return None
        return loader.sources.pop()  # Lightning reads no batch ahead from a loader with a length


class _Closure(automatic.Closure):
    """The guard has run the backward pass, and Lightning would warn of a step that it skips."""

    @torch.enable_grad()
    def closure(self, *args: Any, **kwargs: Any) -> automatic.ClosureResult:
        return self._step_fn()


def _key(members: Members) -> bytes:
    """Under batch normalisation, the guard runs a lone example twice over."""
    return np.unique(members).tobytes()


def _is_finite(record: Record) -> bool:
    loss: Tensor | float = record.outputs.get("loss", 0.0)
    return math.isfinite(loss)
