"""State between two steps that no state_dict holds: the attributes of callbacks and optimizers, and the generators."""

from collections.abc import Collection
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from torch.optim import Optimizer

from runner.engine.assembly.experiment import Experiment
from runner.engine.device.randomness import generator_states, set_generator_states
from runner.engine.lightning.hooks import overrides
from runner.engine.state.plain import freeze, thaw
from runner.engine.state.tracked import CallbackState, Skips

# An optimizer's state_dict holds these.
OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults", "step")


class BetweenSteps:
    def __init__(self, trainer: Any, module: pl.LightningModule, model: Any, untracked: Skips) -> None:
        self._module, self._model, self._untracked = module, model, untracked
        roots = {
            f"optimizer{number or ''}": optimizer
            for number, optimizer in enumerate(trainer.optimizers)
            if not type(optimizer).__module__.startswith("torch.optim.")
        }
        self._has_own_optimizer = bool(roots)
        for callback in trainer.callbacks:
            if not overrides(callback, "state_dict", pl.Callback) and not isinstance(callback, ProgressBar):
                repeats = sum(type(one) is type(callback) for one in roots.values())
                roots[type(callback).__name__ + "'" * repeats] = callback
        self._state = CallbackState(roots, self._skips, module, module.device) if roots else None

    def capture(self, experiment: Experiment) -> dict[str, Any]:
        rows = {"rows": experiment.row_hashes}
        # Only these three draw random numbers outside a slice.
        if not (self._has_own_optimizer or experiment.has_hooks or experiment.runs_whole_step):
            return rows
        attributes = self._state and self._state.capture()
        if self._state and attributes:
            for path in self._state.unsaved_tensors(attributes):
                experiment.process.inexact(f"{path} changes and no checkpoint holds it; return it from a state_dict")
        return {**rows, "generators": freeze(generator_states()), "attributes": attributes}

    def restore(self, captured: dict[str, Any] | None) -> None:
        if captured and "generators" in captured:
            set_generator_states(thaw(captured["generators"], self._module.device))
            if self._state and captured["attributes"]:
                self._state.apply(captured["attributes"])

    def _skips(self, owner: Any) -> Collection[str]:
        if owner is self._module or owner is self._model:
            return vars(owner).keys()  # A callback may hold it, and its state is carried already.
        return OF_EVERY_OPTIMIZER if isinstance(owner, Optimizer) else self._untracked(owner)
