"""A module's torchmetrics. Inside a slice each holds that slice alone, and between steps the sum of all slices."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from runner.engine.device.capture import is_capturing
from runner.engine.device.transfer import map_tensors, move_all
from runner.engine.evaluation import metric_states
from runner.engine.evaluation.metric_states import States
from runner.internals import torchmetrics as internals


class Metrics:
    """Each is known by its path in the module. A path starts with a dot, so that none is the name of a reduction."""

    def __init__(self, module: nn.Module) -> None:
        self._metrics: dict[str, Metric] = {}
        for name, part in module.named_modules():
            if isinstance(part, MetricCollection):  # Groups share states behind our back.
                internals.separate_states(part)
            elif isinstance(part, Metric):
                internals.never_sync(part)
                self._metrics[f".{name}"] = part
        self.paths = {id(metric): path for path, metric in self._metrics.items()}
        self._held: dict[str, States] = {}
        """What each metric has gathered from slices since its last reset."""
        self._spent: set[str] = set()
        """Those whose epoch has ended. They keep their state for hooks to read, until their next update."""

    def __contains__(self, path: str) -> bool:
        return path in self._metrics

    @contextmanager
    def of_slice(self) -> Iterator[dict[str, States]]:
        """Once the block has ended, the mapping holds the states of the metrics that it updated."""
        updated: dict[str, States] = {}
        with self._set_aside(self._metrics), self._unvalidated() if is_capturing() else nullcontext():
            yield updated
            for path, metric in self._metrics.items():
                if metric.update_count and internals.defaults(metric):
                    updated[path] = metric_states.capture(metric, deep=False, device=None)

    @contextmanager
    def live(self) -> Iterator[None]:
        """Around a whole step, which updates the metrics themselves, as under Lightning."""
        while self._spent:
            self._metrics[self._spent.pop()].reset()
        counts = {path: self._metrics[path].update_count for path in self._held}
        yield
        self._held = {path: one for path, one in self._held.items() if self._metrics[path].update_count == counts[path]}

    def merge(self, slices: Iterable[Mapping[str, States]]) -> dict[str, States]:
        merged: dict[str, States] = {}
        for updated in slices:
            for path, states in updated.items():
                merged[path] = metric_states.merge(self._metrics[path], merged.get(path), states, deep=False)
        return merged

    def of_step(self, name: str, path: str, merged: Mapping[str, States]) -> dict[str, Any]:
        """A metric's value on the `merged` states alone."""
        inner = _within(path, merged)
        if not inner:
            return {}
        with self._set_aside({*inner, path}):
            on_host = metric_states.computes_on_host(self._metrics[path])  # Reading its value would wait for a GPU.
            for other in inner:
                states = merged[other] if on_host else self._on_device(other, merged[other])
                metric_states.restore(self._metrics[other], states, deep=False)
            return metric_states.results(name, self._metrics[path])

    def gather(self, merged: Mapping[str, States]) -> None:
        """Add a step's states to those that the metrics hold."""
        for path, states in merged.items():
            earlier = None if self._is_reset(path) else self._held.get(path)
            self._spent.discard(path)
            states = self._on_device(path, states)
            self._held[path] = metric_states.merge(self._metrics[path], earlier, states, deep=False)
            metric_states.restore(self._metrics[path], self._held[path], deep=False)
        if merged:
            for metric in self._metrics.values():
                internals.forget_value(metric)  # A wrapper would answer from its cache.

    def end_epoch(self, name: str, path: str) -> dict[str, Any]:
        """A metric's value on all that it has gathered. Its next update starts afresh."""
        self.spend(path)
        return metric_states.results(name, self._metrics[path])

    def spend(self, path: str) -> None:
        self._spent.update(_within(path, self._metrics))

    def state(self) -> dict[str, Any]:
        updated = [path for path, one in self._metrics.items() if internals.defaults(one) and not self._is_reset(path)]
        held = {path: self._held[path] for path in updated if path in self._held}
        # Those that hooks or whole steps update keep their own dtypes.
        own = {path: dict(self._metrics[path].metric_state) for path in updated if path not in held}
        return {"held": held, "from_slices": list(self._held), "own": own}

    def restore(self, state: Mapping[str, Any]) -> None:
        held = {path: self._on_device(path, states) for path, states in state["held"].items()}
        for path, states in held.items():
            metric_states.restore(self._metrics[path], states, deep=False)
        self._held = {path: states for path, states in held.items() if path in state["from_slices"]}
        for path, states in state.get("own", {}).items():
            vars(self._metrics[path]).update(map_tensors(Tensor.clone, self._on_device(path, states)))
            internals.mark_updated(self._metrics[path])

    def _on_device(self, path: str, states: States) -> States:
        """Hooks find a metric's states where the metric is, as under Lightning."""
        return move_all(states, self._metrics[path].device)

    @contextmanager
    def _set_aside(self, paths: Iterable[str]) -> Iterator[None]:
        """Give these metrics their initial states within the block."""
        kept = {path: _clear(self._metrics[path]) for path in paths}
        try:
            yield
        finally:
            for path, attributes in kept.items():
                vars(self._metrics[path]).update(attributes)

    @contextmanager
    def _unvalidated(self) -> Iterator[None]:
        """Checking a metric's arguments waits for the GPU. Eager slices and audits still check them."""
        checking = [metric for metric in self._metrics.values() if getattr(metric, "validate_args", False)]
        for metric in checking:
            vars(metric)["validate_args"] = False
        try:
            yield
        finally:
            for metric in checking:
                vars(metric)["validate_args"] = True

    def _is_reset(self, path: str) -> bool:
        """By the user, or as Lightning resets a logged metric when its epoch ends."""
        return path in self._spent or not self._metrics[path].update_count


def _within(outer: str, paths: Iterable[str]) -> list[str]:
    """`outer` itself, and the metrics that it wraps."""
    return [path for path in paths if f"{path}.".startswith(f"{outer}.")]


def _clear(metric: Metric) -> dict[str, Any]:
    """Give the metric its initial state, and return the attributes that it had."""
    kept = {name: getattr(metric, name) for name in (*internals.defaults(metric), *internals.BOOKKEEPING)}
    for name, default in internals.defaults(metric).items():
        setattr(metric, name, default.to(metric.device, copy=True) if isinstance(default, Tensor) else [])
    vars(metric).update(internals.BOOKKEEPING)
    return kept
