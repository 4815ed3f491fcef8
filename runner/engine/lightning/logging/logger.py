"""The object that user code sees as `self.logger`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from pytorch_lightning import loggers

from runner.engine.device.capture import prevent_capture
from runner.engine.lightning.logging.logger_link import Relayed, link
from runner.engine.step import logger_calls
from runner.internals.wandb import redirect_globals

# In a plain script, `wandb.init` sets these attributes of the wandb module.
WANDB_GLOBALS = ("log", "watch", "unwatch", "define_metric", "config", "summary", "save", "alert", "log_artifact")


class RunLogger(loggers.Logger):
    """`self.logger` inside a slice. Hooks see its subclass `Recorder`."""

    experiment: Any = Relayed("experiment")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("log_") or name in ("watch", "use_artifact"):
            return Relayed(name)
        raise AttributeError(f"self.logger has no {name}.")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Numbers join the step's line of metrics.jsonl, and the rest goes to the logger plugin alone."""
        prevent_capture("the step calls the logger")
        numbers = {name: _number(value) for name, value in metrics.items() if _is_number(value)}
        if (calls := logger_calls.current()) is None:
            self.add_numbers(numbers)
        elif calls.counts and numbers:
            calls.made.append(numbers)
        if others := {name: value for name, value in metrics.items() if name not in numbers}:
            Relayed("log_metrics")(others, step)

    def add_numbers(self, numbers: Mapping[str, float]) -> None:
        """Log numbers from a hook. Before there is a Trainer, they go straight to the logger plugin."""
        self.pass_on(numbers)

    def pass_on(self, numbers: Mapping[str, float]) -> None:
        if numbers and (ours := link()) and ours.described:
            Relayed("log_metrics")(numbers)

    def add_calls(self, calls: list[Any]) -> None:
        """Deliver the logger calls that slices have recorded."""
        for call in calls:
            if not isinstance(call, str):
                self.add_numbers(call)
            elif ours := link():
                ours.deliver(call)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """Do nothing, since config.yaml already holds them."""

    @property
    def save_dir(self) -> str:
        return str(ours.folder) if (ours := link()) and ours.folder else "."

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""


def redirect_logger_calls() -> None:
    """Make code that was written for wandb, or for one of Lightning's loggers, log to this run."""
    name = ours.described.lightning_class if (ours := link()) and ours.described else None
    attributes = {key: Relayed("experiment", key) for key in WANDB_GLOBALS}
    redirect_globals(attributes | ({"run": Relayed("experiment")} if name == "WandbLogger" else {}))
    if name:  # Code often checks `isinstance(self.logger, WandbLogger)` before it logs an image.
        getattr(loggers, name).register(RunLogger)


def _is_number(value: Any) -> bool:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return all(size == 1 for size in value.shape) and isinstance(value.item(), Real)
    return isinstance(value, Real)


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
