"""A pass that is undone leaves no trace in the module's torchmetrics, as in its buffers."""

import copy
from functools import cached_property
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from surefoot.guard.passes import Buffers, Runner


class _Saved:
    """States go back into the objects that held them, which a `MetricCollection` shares."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._attributes = metric, dict(vars(metric))
        self._states: list[tuple[Any, Any]] = [
            (state, state.clone() if isinstance(state, Tensor) else copy.copy(state))
            for state in metric.metric_state.values()
        ]

    def restore(self) -> None:
        vars(self._metric).update(self._attributes)
        for state, content in self._states:
            if not isinstance(state, Tensor):
                state[:] = content
            elif not state.is_inference():  # which no training pass can have changed
                state.data = content.clone()


class _WithMetrics(Buffers):
    metrics: list[_Saved]


class MeteredRunner(Runner):
    @cached_property
    def _metrics(self) -> list[Metric]:
        return [module for module in self.model.modules() if isinstance(module, Metric)]

    def copy_buffers(self, spare: Buffers | None = None) -> Buffers:
        copies = _WithMetrics(*super().copy_buffers(spare))
        copies.metrics = [*map(_Saved, self._metrics)]
        return copies

    def restore_buffers(self, copies: Buffers) -> None:
        super().restore_buffers(copies)
        assert isinstance(copies, _WithMetrics)
        for saved in copies.metrics:
            saved.restore()
