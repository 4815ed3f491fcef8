"""From a config to a model, and from a model to what the engine trains."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pytorch_lightning.callbacks import Timer
from torch import nn

from runner.config.batching import Batching
from runner.config.build import build, locate, parameters
from runner.contracts import Config, Task
from runner.engine.build import optimizers
from runner.engine.build.length import Length
from runner.engine.build.models import build_model
from runner.engine.build.sources import datamodule_of, own_module
from runner.engine.data.splits import Data
from runner.engine.evaluation.monitor import Monitor
from runner.engine.lightning import callbacks, hooks
from runner.engine.lightning.learner import LightningLearner, is_lightning
from runner.engine.lightning.optimizers import adopt
from runner.engine.lightning.replacements import replace
from runner.engine.lightning.task_learner import TaskLearner
from runner.engine.lightning.trainer_proxy import TrainerProxy
from runner.engine.step.learner import Learner
from runner.runtime.process import Process


class Inputs(NamedTuple):
    """What is known before the model is built."""

    config: Config
    source: Any
    data: Data
    task: Callable[[], Task]
    """Called only where it is needed: a LightningModule needs no task, and its rows need be no pairs."""


def model_arguments(inputs: Inputs) -> Config:
    """Those that the model's `_target_` names, of the ones that we offer."""
    arguments = {
        "input_shape": lambda: inputs.data.input_shape,
        "num_outputs": lambda: inputs.task().num_outputs,
        "configured_task": inputs.task,
    }
    named = parameters(locate("model", inputs.config["model"]))
    return {name: find() for name, find in arguments.items() if name in named}


def configured_model(inputs: Inputs, arguments: Config) -> nn.Module:
    config, with_loaders = inputs.config, own_module(inputs.config, inputs.source)
    if with_loaders is not None:
        return with_loaders
    return build_model(config["model"], inputs.data, config["batch"]["slicing"], **arguments)


def learner_for(model: Any, inputs: Inputs, length: Length, process: Process) -> tuple[Learner, Monitor]:
    config, source = inputs.config, inputs.source
    if not is_lightning(model):
        task, configure = inputs.task(), partial(optimizers.configure, config, Batching.of(config).recipe)
        return TaskLearner(model, task, configure), Monitor.of(config["task"], task)
    proxy = TrainerProxy(model)
    proxy.set_length(length.steps, length.calendar)
    proxy.describe(config["trainer"], getattr(source, "given", {}), process.assignment.folder)
    proxy.datamodule = datamodule_of(source)
    learner = LightningLearner(model, proxy, process, inputs.data.splits, model is own_module(config, source))
    return learner, learner.monitor(config["task"])


def choose_optimizer(learner: LightningLearner, config: Config, batching: Batching, takes_task: bool) -> Config:
    """The module's own, or else the config's. Returns the facts about what the module does for itself."""
    module, unused = learner.module, [] if takes_task else ["task.loss", "task.metrics", "task.class_weights"]
    if hooks.overrides(module, "configure_optimizers"):
        return {"lr": adopt(learner, batching), "unused_settings": [*unused, "optimizer", "scheduler"]}
    replace(module, "configure_optimizers", lambda: optimizers.configure(config, batching.recipe, module))
    return {"unused_settings": unused}


def configured_callbacks(config: Config, modules_own: list[Any]) -> list[Any]:
    named = {
        f"callbacks.{name}": build(f"callbacks.{name}", callbacks.with_numbered_epochs(node))
        for name, node in config["callbacks"].items()
    }
    callbacks.refuse_unservable(named | {f"The module's {type(one).__name__}": one for one in modules_own})
    return [*named.values(), *([Timer(limit)] if (limit := config["trainer"]["max_time"]) else [])]
