"""What the built-in tasks share: a loss and metrics that the config names."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.aggregation import BaseAggregator

from runner.config.build import build, locate, prepare
from runner.contracts import Config, Measure
from runner.engine import Data, to_device
from runner.errors import InputError
from runner.progress import warn

# torch's losses, as classes or functions, that give every element the same weight.
ROW_LOSSES = {
    *("l1", "mse", "huber", "smoothl1", "poissonnll", "kldiv", "bce", "bcewithlogits", "binarycrossentropy"),
    *("binarycrossentropywithlogits", "softmargin", "multilabelsoftmargin", "multimargin", "multilabelmargin"),
    "hingeembedding",
}
DEFAULT_LOSSES = ({"_target_": "torch.nn.CrossEntropyLoss"}, {"_target_": "torch.nn.MSELoss"})
DEFAULT_REGRESSION_METRICS = ("mse", "mae", "r2")


class ConfiguredTask(nn.Module):
    """The base of the built-in tasks. It is a module, so that a loss's tensors follow the model's device and dtype."""

    def __init__(self, loss: Config, metrics: Mapping[str, Config | None], monitor: str | None) -> None:
        super().__init__()
        self.loss = _build_loss(loss)
        self.summed = getattr(self.loss, "reduction", loss.get("reduction")) == "sum"
        self.is_sum_over_rows = _is_standard(loss["_target_"])
        """Whether that is known. A loss also declares it by returning a pair (sum, weight)."""
        self.monitor = monitor
        self._nodes = {name: node for name, node in metrics.items() if node is not None}
        self._metrics: dict[int, dict[str, Metric]] = {}
        self.takes_any_output = not loss["_target_"].startswith("torch.")
        self.takes_models_loss = False
        self.unfit_metrics: list[str] = []
        """Those that cannot score the model's output, and are left out."""
        self._has_default_loss, self._has_prediction = loss in DEFAULT_LOSSES, True

    def adapt(self, output: Any, target: Any, rows: int, has_targets: bool) -> None:
        """Adapt to the form of the model's output. The engine calls this before training, with a few rows."""
        if not self.takes_any_output and _own_loss(output) is not None and (rows > 1 or not has_targets):
            if not self._has_default_loss:
                raise InputError(
                    "The model returns its own loss, so task.loss and task.class_weights would have no effect.\n"
                    "Leave them unset, or set task.loss._target_ to your own function of (output, target)."
                )
            self.takes_models_loss, self.is_sum_over_rows = True, False
        elif not has_targets and not self.takes_any_output:
            if not self.can_score(output, target):
                raise InputError(
                    "The data's rows have no target, and the model returns neither a loss nor a tensor of its input's "
                    "size.\nReturn the loss, or set task.loss._target_ to your own function of (output, input)."
                )
            return warn("The data's rows have no target, so task.loss compares the model's output with its input.")
        elif not self.takes_any_output:
            return
        prediction = _first(output)
        # A language model shifts its labels itself, so its logits do not line up with them.
        is_shifted = self.takes_models_loss and isinstance(target, Tensor) and target.numel() > rows
        is_plain = isinstance(getattr(output, "logits", output), Tensor) and has_targets and not self.takes_models_loss
        self._has_prediction = is_plain or (self.can_score(prediction, target) and not is_shifted)
        if not self._has_prediction:
            self.unfit_metrics = list(self._nodes)
        elif not has_targets:  # The output may be noise, and no reconstruction.
            self.unfit_metrics = [name for name in self._nodes if name in DEFAULT_REGRESSION_METRICS]
        self._nodes = {name: node for name, node in self._nodes.items() if name not in self.unfit_metrics}
        self._metrics.clear()
        if self.unfit_metrics:
            warn(f"The model's output is not a prediction of a target, so there is no {', '.join(self.unfit_metrics)}.")
        if self._nodes and isinstance(output, tuple | list) and not hasattr(output, "logits"):
            warn(f"task.metrics score the first of the model's {len(output)} outputs.")

    def can_score(self, prediction: Any, target: Any) -> bool:
        """Whether the two have shapes that the metrics take."""
        return isinstance(prediction, Tensor) and isinstance(target, Tensor) and prediction.numel() == target.numel()

    def models_loss(self, output: Any, rows: int) -> Measure:
        """Use the loss that the model returned, as a mean over rows. Other scalars in a mapping are logged."""
        if (loss := _own_loss(output)) is None:
            raise InputError("The model returned its loss in evaluation mode, and now none. Return it in both modes.")
        others = output.items() if isinstance(output, Mapping) else ()
        logged = {name: one.detach() for name, one in others if name != "loss" and _is_number(one)}
        return Measure(loss * rows, rows, logged)

    def plain_outputs(self, output: Any) -> dict[str, list[Any]]:
        """The prediction columns for an output that does not predict the target: each of its tensors that has rows."""
        parts = output if isinstance(output, Mapping) else {"output": output}
        if isinstance(output, tuple | list):
            parts = {f"output_{number}": one for number, one in enumerate(output)}
        if not (columns := {name: one.tolist() for name, one in parts.items() if getattr(one, "ndim", 0)}):
            raise InputError("The model returns only its loss, so there is nothing to predict. Omit --predictions.")
        return columns

    def metrics(self, width: int) -> dict[str, Metric]:
        if width not in self._metrics:
            targets = {name: self._locate_metric(name) for name in self._nodes}
            fitting = [name for name, target in targets.items() if width <= getattr(target, "max_classes", width)]
            self._metrics[width] = {name: self._build_metric(name, width) for name in fitting}
        return self._metrics[width]

    def metric_arguments(self, width: int) -> Config:
        """The arguments that are passed to each metric whose signature names them."""
        raise NotImplementedError

    def dummy_example(self) -> tuple[int, Tensor, Tensor]:
        """A width, and one prediction and one target as a metric would be fed them."""
        raise NotImplementedError

    def targets_per_row(self, data: Data) -> int:
        return 1

    def listing_metrics(self) -> dict[str, Metric]:
        """Fresh copies of the metrics that keep a list, each fed one target, which shows what a target costs."""
        width, prediction, target = self.dummy_example()
        found = {}
        for name, metric in self._metrics.get(width, {}).items():
            parts = [part for part in metric.modules() if isinstance(part, Metric)]
            if any(isinstance(state, list) for part in parts for state in part.metric_state.values()):
                with suppress(Exception):  # A user's metric may refuse it, and is then measured when it is first used.
                    fresh = self._build_metric(name, width)
                    self.feed(fresh, prediction, target)
                    found[name] = fresh
        return found

    def feed(self, metric: Metric, predictions: Tensor, target: Tensor, reset: bool = True) -> None:
        """Update a metric. Built-in ones run on the device; a user's stays on the CPU, where alone it may work."""
        if isinstance(metric, BaseAggregator):
            raise InputError(
                f"task.metrics holds a {type(metric).__name__}, which takes one value rather than predictions and "
                "targets. To log a value, return it from task.loss in a mapping, beside 'loss'."
            )
        if not predictions.is_cpu and not _supports_gpu(metric):
            predictions, target = predictions.cpu(), target.cpu()
        elif not predictions.is_cpu and metric.device != predictions.device:
            vars(metric.to(predictions.device))["validate_args"] = False  # Those checks wait for the GPU.
        if reset:
            metric.reset()
        with torch.autocast(predictions.device.type if predictions.is_cuda else "cpu", enabled=False):
            metric.update(predictions, target)

    def measure_any(self, output: Any, target: Any, count: int) -> Measure:
        """Apply a loss that we know nothing about to `count` rows."""
        result, logged = self.loss(output, target), {}
        if isinstance(result, Mapping):
            logged = {name: value.detach() if isinstance(value, Tensor) else value for name, value in result.items()}
            logged.pop("loss", None)
            result = result.get("loss")
        if isinstance(result, tuple) and len(result) == 2:
            self.is_sum_over_rows = True
            return Measure(result[0], result[1].detach() if isinstance(result[1], Tensor) else result[1], logged)
        if not isinstance(result, Tensor):
            raise InputError(
                f"task.loss returned a {type(result).__name__}. Return the mean as a tensor, a pair (sum, weight), "
                "or a mapping that holds either under 'loss'."
            )
        return Measure(result if self.summed else result.mean() * count, count, logged)

    def _locate_metric(self, name: str) -> Any:
        key, node = f"task.metrics.{name}", self._nodes[name]
        if "_target_" not in node:
            raise InputError(f"{key} has no _target_. Set {key}._target_ to a torchmetrics class.")
        return locate(key, node)

    def _build_metric(self, name: str, width: int) -> Metric:
        key, node = f"task.metrics.{name}", self._nodes[name]
        offered, target = self.metric_arguments(width), self._locate_metric(name)
        try:
            if isinstance(target, type) and target.__new__ is not object.__new__:
                # torchmetrics.Accuracy and its like take their arguments in __new__, and return another class.
                accepted = inspect.signature(target.__new__).parameters
                metric = prepare(key, node)(**{k: v for k, v in offered.items() if k in accepted and k not in node})
            else:
                metric = build(key, node, **offered)
        except (TypeError, ValueError) as error:
            raise InputError(f"{key} cannot be built: {error}") from error
        if not isinstance(metric, Metric | MetricCollection):
            raise InputError(f"{key} is a {type(metric).__name__}. Name a torchmetrics.Metric.")
        return metric.set_dtype(torch.float64)  # type: ignore[return-value]


def _is_standard(target: str) -> bool:
    name = target.rpartition(".")[2].lower().replace("_", "").removesuffix("loss")
    return target.startswith("torch.nn.") and name in ROW_LOSSES


def _supports_gpu(metric: nn.Module) -> bool:
    packages = ("torchmetrics.classification", "torchmetrics.regression", "runner.")
    return type(metric).__module__.startswith(packages)


def logits_of(output: Any) -> Tensor:
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}, which task.loss cannot take. Return one tensor or your own "
            "loss, or set task.loss._target_ to a function of (output, target)."
        )
    return output


def prediction_of(output: Any) -> Tensor:
    """The tensor that metrics score: the first of several outputs."""
    return logits_of(_first(output))


def _first(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) and output else output)


def _own_loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return loss if _is_number(loss) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim


def rows_where(kept: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Select rows by `kept`, a flat CPU mask. A mask on a GPU would force a wait for the results' sizes."""
    rows = kept.nonzero()[:, 0]
    return [tensor.index_select(0, to_device(rows, tensor.device)) for tensor in tensors]


def _build_loss(node: Config) -> Any:
    """Build the loss from a class, from a function of (output, target), or from a function that returns one."""
    if "_target_" not in node:
        raise InputError("task.loss has no _target_. Set task.loss._target_=torch.nn.MSELoss, for example.")
    target = locate("task.loss", node)
    if not isinstance(target, type):
        unbound = [
            p for p in inspect.signature(target).parameters.values() if p.default is p.empty and p.name not in node
        ]
        if node.get("_partial_") or len(unbound) >= 2:
            return prepare("task.loss", node)
    return build("task.loss", node)
