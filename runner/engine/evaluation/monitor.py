"""The metric that picks the best weights. Its direction is the user's or its Metric's, and is never guessed."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from runner.contracts import Config
from runner.engine.data.splits import Data, kind_of
from runner.engine.evaluation.metric_calls import Call
from runner.engine.step.dry_run import evaluation_dry_run
from runner.engine.step.learner import Learner
from runner.engine.step.precision import Precision
from runner.errors import InputError, suggest
from runner.runtime.assignment import Assignment

TRIAL_ROWS = 8
# The names under which the engine looks for a LightningModule's validation loss.
LOSS = re.compile(r"val[/_]loss(_epoch)?(/dataloader_idx_\d+)?")


class Monitor(NamedTuple):
    name: str | None
    higher_is_better: bool = False
    plateau: str | None = None
    """What ReduceLROnPlateau is fed in its place: "loss", or in a run from before release 0.3 "loss at each epoch"."""

    def facts(self) -> Config:
        return {key: value for key, value in self._asdict().items() if key != "plateau" or value}


def choose_monitor(
    config: Config, assignment: Assignment, learner: Learner, data: Data, precision: Precision, datamodule: Any
) -> Monitor:
    given, node, is_module = assignment.monitor or {}, config["task"], learner.model is learner.module
    name, mode, metric = node.get("monitor"), node.get("monitor_mode"), None
    if name and not is_module:
        name, metric = _of_task(node, learner.task)  # type: ignore[attr-defined]
    elif given:
        name = given["name"]
    elif name == "val/accuracy" and mode != "max":  # The default of a task whose metrics the module lacks.
        name = "val/loss"
    splits = [split for split in data.splits if kind_of(split) == "val" and learner.can_score(split)]
    if mode or not name or LOSS.fullmatch(name):
        direction = mode == "max"
    elif given.get("name") == name and "higher_is_better" in given:  # A stored run's.
        direction = given["higher_is_better"]
    else:
        if is_module and splits:
            metric = _logged_under(name, learner, data, splits, precision, datamodule)
        direction = getattr(metric, "higher_is_better", None)
    if direction is None and splits and not assignment.mode.evaluates:
        raise InputError(
            f"task.monitor={name} picks the best weights, and no Metric says whether higher or lower is better.\n"
            "Set task.monitor_mode=max or task.monitor_mode=min."
        )
    return Monitor(name, bool(direction), _plateau(config["scheduler"], given))


def _plateau(scheduler: Config, given: Config) -> str | None:
    if given.get("plateau_reads_loss"):
        return "loss at each epoch"
    # With neither a monitor nor mode=max set, it minimises, as torch's default is.
    is_default = "Plateau" in scheduler["_target_"] and not given and scheduler.get("mode") != "max"
    return "loss" if is_default else given.get("plateau")


def _of_task(node: Config, task: Any) -> tuple[str, Any]:
    name = node["monitor"] if "/" in node["monitor"] else f"val/{node['monitor']}"
    metrics = task.metrics(getattr(task, "first_width", None) or task.num_outputs)
    split, key, *_ = name.split("/")
    if node.get("metrics", {}).get(key, "") is None or key in getattr(task, "unfit_metrics", ()):
        return "val/loss", None
    # A user's own loss may log values whose names we cannot know yet.
    unknown = key not in (*metrics, "loss") and node.get("loss", {}).get("_target_", "").startswith("torch.")
    if split != "val" or unknown:
        remedy = suggest(key, [*metrics, "loss"], "val/")
        raise InputError(f"task.monitor={node['monitor']} is not a validation metric of the task. {remedy}")
    return name, metrics.get(key)


def _logged_under(
    name: str, learner: Learner, data: Data, splits: list[str], precision: Precision, datamodule: Any
) -> Any:
    """The Metric that a dry run of validation_step logs under `name`, or else the attribute with that name."""
    module, name = learner.module, re.sub(r"_epoch(?=/|$)", "", name)
    parts, path = dict(module.named_modules()), name.replace("/", "_")
    if all(getattr(part, "higher_is_better", None) is None for part in parts.values()):
        return None
    for split in splits:
        # The step may need what a hook has yet to set up. A real fault is raised again when it validates.
        with evaluation_dry_run(learner, precision.device, datamodule=datamodule), suppress(Exception):
            rows = np.arange(min(TRIAL_ROWS, data.splits[split].rows))
            batch = precision.prepare(data.splits[split].fetch(rows, seed=0))
            with precision.computing():
                extra = learner.evaluate(batch, 0, len(rows), split).extra
            if origin := extra["origins"].get(name):
                path = "" if origin[1] else Call(*extra["calls"][origin[0]]).path[1:]
            elif name in extra["how"] and (logged := extra["how"][name].reduction).startswith("."):
                path = logged[1:]
    data.rewind()
    return parts.get(path) if path else None
