"""Building the model from a config, and wrapping it in the `Learner` that the engine trains."""

from functools import cache, partial
from typing import Any

import torch
from pytorch_lightning.callbacks import Timer

from runner.config.batching import Batching
from runner.config.build import build, locate, parameters
from runner.contracts import Config, Task
from runner.engine.assembly import optimizers
from runner.engine.assembly.length import Length
from runner.engine.assembly.live import Live
from runner.engine.assembly.models import build_model, convert, lazy_layers, materialize, show_output_to_task
from runner.engine.assembly.slicing import has_own_model
from runner.engine.assembly.sources import datamodule_of, draw_loader_seeds, own_module
from runner.engine.data.loader import Batches
from runner.engine.data.splits import Data
from runner.engine.device.randomness import own_randomness, seed_all
from runner.engine.evaluation.monitor import Monitor, choose_monitor
from runner.engine.lightning import callbacks, hooks
from runner.engine.lightning.learner import LightningLearner, is_lightning
from runner.engine.lightning.optimizers import adopt, rate_of
from runner.engine.lightning.replacements import replace
from runner.engine.lightning.task_learner import TaskLearner
from runner.engine.lightning.trainer_proxy import TrainerProxy
from runner.engine.step.learner import Learner
from runner.engine.step.precision import Precision
from runner.errors import InputError
from runner.runtime.process import Process

TASK = "configured_task"


def build_learner(
    config: Config, process: Process, source: Any, data: Data, batches: Batches, precision: Precision, live: Live | None
) -> tuple[Learner, Monitor, torch.dtype, Config]:
    """The learner in `precision`, its monitor, the dtype in which its model was built, and facts for the summary."""
    trainer, choices = config["trainer"], dict[str, str]()

    @cache
    def task() -> Task:
        """Build the task on first use. A LightningModule needs no task, and its rows need not be pairs."""
        if tasks := process.assignment.tasks:
            if isinstance(node := tasks[data.task], str):
                raise InputError(f"The data's task is {data.task}, unless you set task. {node}")
            config["task"], choices["task"] = node, data.task
        seed_all(config["seed"], precision.device)
        built: Task = build("task", config["task"], data=data)
        return built

    offers: Config = {"input_shape": lambda: data.input_shape, "num_outputs": lambda: task().num_outputs, TASK: task}
    # Arguments that the config sets are not computed, since counting the classes may read every row.
    unset = [name for name in parameters(locate("model", config["model"])) if config["model"].get(name) is None]
    arguments = {name: find() for name, find in offers.items() if name in unset}
    given = {name: arguments.get(name) for name in ("input_shape", "num_outputs")}
    facts: Config = {"choices": choices, "model_arguments": given}
    if not live:  # So that a model starts as it does after torch.manual_seed(seed).
        seed_all(config["seed"], precision.device)
    model: Any = live.module if live else own_module(config, source)
    if model is None:
        model = build_model(config["model"], data, config["batch"]["slicing"], **arguments)
    learner: Learner
    if is_lightning(model):
        proxy = TrainerProxy(model, live and live.trainer)
        proxy.show_devices(live.devices if live else 1)
        length = Length.of(trainer, batches.plan, {0: trainer["accumulate_grad_batches"]})
        proxy.set_length(length.steps, length.schedule)
        proxy.describe(trainer, getattr(source, "given", {}), process.assignment.folder)
        proxy.datamodule = datamodule_of(source)
        learner = LightningLearner(model, proxy, process, data.splits, model is getattr(source, "source", None))
        facts["unused_settings"] = [] if TASK in arguments else ["task.loss", "task.metrics", "task.class_weights"]
    else:
        learner = TaskLearner(model, task(), partial(optimizers.configure, config, Batching.of(config).recipe))
    built_dtype = next((weight.dtype for weight in learner.module.parameters()), torch.float32)
    convert(learner.module, precision, trainer["channels_last"])
    if lazy_layers(learner.module):
        with own_randomness():
            batch = precision.prepare(batches.whole(work := batches.work(0)))
        draw_loader_seeds(source, ["train"])
        materialize(learner, batch, work.rows, precision)
    if scripts_own := live and not process.assignment.monitor and live.monitor():
        process.assignment.monitor = scripts_own
    if has_own_model(learner):
        show_output_to_task(learner, data, config, precision)
    monitor = choose_monitor(config, process.assignment, learner, data, precision, datamodule_of(source))
    if isinstance(learner, LightningLearner) and not live:
        facts["monitor_guessed"] = bool(monitor.name) and not config["task"].get("monitor_mode")
    return learner, monitor, built_dtype, facts


def choose_optimizer(learner: Learner, config: Config, facts: Config) -> None:
    """Use the LightningModule's optimizer if it has one, or else the config's. The choice is added to `facts`."""
    module, batching = learner.module, Batching.of(config)
    if isinstance(learner, LightningLearner) and hooks.overrides(module, "configure_optimizers"):
        own = adopt(learner, batching)
        learner.proxy.show_devices(1)
        facts |= {
            "lr": rate_of(own, "initial_lr"),
            "unused_settings": [*facts["unused_settings"], "optimizer", "scheduler"],
        }
        return optimizers.choose_sparsity(module, list(map(type, own)))
    if isinstance(learner, LightningLearner):
        replace(module, "configure_optimizers", lambda: optimizers.configure(config, batching.recipe, module))
    optimizers.parameter_groups(config, batching.recipe, module)  # A wrong pattern is refused before the run starts.
    optimizers.choose_sparsity(module, [locate("optimizer", config["optimizer"])])


def configured_callbacks(config: Config, modules_own: list[Any], scripts: list[Any], evaluates: bool) -> list[Any]:
    named = {
        f"callbacks.{name}": build(f"callbacks.{name}", callbacks.with_numbered_epochs(node))
        for name, node in config["callbacks"].items()
        if not (evaluates and callbacks.serves_training(locate(f"callbacks.{name}", node)))
    }
    if evaluates:
        named = {name: one for name, one in named.items() if callbacks.keep_for_evaluation(one)}
    callbacks.refuse_unservable({f"The script's {type(one).__name__}": one for one in scripts})
    callbacks.refuse_unservable(named | {f"The module's {type(one).__name__}": one for one in modules_own})
    return [*scripts, *named.values(), *([Timer(limit)] if (limit := config["trainer"]["max_time"]) else [])]
