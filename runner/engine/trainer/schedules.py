"""What steers the learning rate and the end of a run: its schedulers, wherever they are kept, and early stopping."""

import math
import sys
from collections.abc import Callable
from typing import Any

from pytorch_lightning.callbacks import Checkpoint, EarlyStopping
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from runner.engine.assembly.experiment import Experiment
from runner.engine.data.splits import kind_of
from runner.engine.device.randomness import generator_states, set_generator_states
from runner.engine.evaluation.monitor import Monitor
from runner.engine.lightning.hooks import overrides
from runner.engine.state.optimizers import SavedParamGroups
from runner.engine.state.tracked import TrackedState
from runner.errors import InputError, suggest


def take_over_plateau(experiment: Experiment, trainer: Any) -> Callable[[], None]:
    """Return a function that steps the config's ReduceLROnPlateau. It runs after each validation, not each epoch."""
    module, monitor, node = experiment.module, experiment.monitor, experiment.config["scheduler"]
    entry = next((one for one in trainer.lr_scheduler_configs if isinstance(one.scheduler, ReduceLROnPlateau)), None)
    is_modules_own = experiment.learner.model is module and overrides(module, "configure_optimizers")
    if entry is None or is_modules_own or monitor.plateau == "loss at each epoch":
        return lambda: None
    if not any(kind_of(split) == "val" for split in experiment.scored_splits):
        raise InputError(
            f"{node['_target_']} follows a validation score, and this run has none. Choose another scheduler."
        )
    if monitor.plateau or not monitor.name:
        monitor = Monitor("val/loss")
    mode = "max" if monitor.higher_is_better else "min"
    if node.get("mode", mode) != mode:
        raise InputError(
            f"scheduler.mode={node['mode']} would take the worst task.monitor={monitor.name} for the best.\n"
            f"Set scheduler.mode={mode}, or name another metric in task.monitor, such as val/loss."
        )
    if entry.scheduler.mode != mode:
        entry.scheduler.load_state_dict({"mode": mode, "best": -math.inf})
    entry.frequency = sys.maxsize  # The Trainer still stores it.

    def feed() -> None:
        if (value := trainer.callback_metrics.get(monitor.name)) is None:
            remedy = suggest(str(monitor.name), trainer.callback_metrics)
            raise InputError(
                f"The scheduler follows task.monitor={monitor.name}, which validation does not give. {remedy}"
            )
        module.lr_scheduler_step(entry.scheduler, value)

    return feed


def kept_schedulers(state: TrackedState, trainer: Any) -> dict[str, LRScheduler]:
    """The schedulers that a module keeps in attributes and has not given to the Trainer, by path."""
    given = [config.scheduler for config in trainer.lr_scheduler_configs]
    values = {path: entry.value for path, entry in state.snapshot().entries.items()}
    return {path: one for path, one in values.items() if isinstance(one, LRScheduler) and one not in given}


def save_before_validation(experiment: Experiment, trainer: Any) -> Callable[[], None]:
    """A function that undoes what a validation does to the module, the callbacks, the schedulers and the generators."""
    # A checkpoint callback must remember the files that it has written.
    callbacks = {str(at): one for at, one in enumerate(trainer.callbacks) if not isinstance(one, Checkpoint)}
    attributes = TrackedState(callbacks, experiment.learner.untracked, experiment.module, experiment.device).initial
    saved = experiment.saved_state(), attributes, SavedParamGroups(trainer.optimizers)
    stoppers = [one for one in trainer.callbacks if isinstance(one, EarlyStopping)]
    given, kept = [one.scheduler for one in trainer.lr_scheduler_configs], kept_schedulers(experiment.state, trainer)
    states = [(one, dict(one.state_dict())) for one in (*given, *kept.values(), *stoppers)]
    stops, generators = trainer.should_stop, generator_states()

    def undo() -> None:
        for owner, state in states:
            owner.load_state_dict(state)
        for one in saved:
            one.restore()
        trainer.should_stop = stops
        set_generator_states(generators)

    return undo
