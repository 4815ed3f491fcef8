"""An experiment, as one process holds it. `assembly.build_experiment` makes one from a resolved config."""

from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import LightningDataModule

from runner.config.batching import Batching
from runner.contracts import Config
from runner.engine.assembly.live import Live
from runner.engine.assembly.sources import datamodule_of, draw_loader_seeds
from runner.engine.audit.auditor import Auditor, has_custom_layers
from runner.engine.checkpoint.restore import Origin
from runner.engine.data.accumulation import AccumulationSchedule
from runner.engine.data.loader import Batches
from runner.engine.data.splits import Data
from runner.engine.evaluation.evaluator import Evaluator
from runner.engine.evaluation.monitor import Monitor
from runner.engine.lightning import hooks
from runner.engine.lightning.callbacks import planned_for_length
from runner.engine.state.saved import SavedState
from runner.engine.state.tracked import TrackedState
from runner.engine.step.precision import Precision
from runner.engine.step.slice_runner import SliceRunner
from runner.runtime.process import Process


@dataclass
class Experiment:
    process: Process
    config: Config
    batching: Batching
    precision: Precision
    source: Any
    """What the data's `_target_` returned."""
    data: Data
    batches: Batches
    accumulation_schedule: AccumulationSchedule
    total_steps: int
    epochs: int
    slice_runner: SliceRunner
    evaluator: Evaluator
    scored_splits: list[str]
    monitor: Monitor
    callbacks: list[Any]
    """Those of the config. `all_callbacks` also has the module's own."""
    has_hooks: bool
    """Whether code other than ours runs between steps, and so may change the model or stop the run."""
    hooks_reach_slices: bool
    """Whether the processes that compute slices are those that run the hooks."""
    origin: Origin
    row_hashes: dict[str, str]
    state: TrackedState
    built_dtype: torch.dtype
    is_sharded: bool
    runs_whole_step: bool
    """Whether batch.slicing=networks: the step runs on the whole batch, and only its networks are sliced."""
    is_slicing_auto: bool
    """It never is in a stored run, whose config has the choice."""
    probes_model: bool
    """Whether batch.slicing=auto chose `step` after a probe of the model, which training must then repeat."""
    findings: Config
    """The `facts` that building it brought to light."""
    live: Live | None = None

    def __post_init__(self) -> None:
        self.learner, self.device = self.slice_runner.learner, self.precision.device
        self.module = self.learner.module
        self.plan, self.recipe = self.batches.plan, self.batching.recipe
        self.total_batches = self.accumulation_schedule.batches_in(self.total_steps)
        self.all_callbacks = [*self.callbacks, *getattr(self.learner, "callbacks", [])]
        self._is_custom = has_custom_layers(self.module)  # Before a strategy adds hooks of its own.
        self._attach_auditor()

    @property
    def datamodule(self) -> LightningDataModule | None:
        return datamodule_of(self.source)

    def facts(self) -> Config:
        """What the supervisor shows, records and compares between processes."""
        return {
            **self.findings,
            **self.origin.facts,
            "config": self.config,
            "has_hooks": self.has_hooks,
            "monitor": self.monitor.facts(),
            "total_steps": self.total_steps,
            "planned_for_length": planned_for_length(self.all_callbacks, self.module),
            "steps_per_epoch": self.accumulation_schedule.steps_in(1),
        }

    def draw_loader_seeds(self, kind: str, is_first: bool = False) -> None:
        draw_loader_seeds(self.source, [kind] if kind in ("train", *self.scored_splits) else [], is_first)

    def saved_state(self) -> SavedState:
        """Save the state that an evaluation may change: attributes, buffers and mutated parameters."""
        rewritten = [self.slice_runner.parameters[name] for name in self.slice_runner.mutations.names]
        return SavedState(self.module, self.state.snapshot(), [*self.module.buffers(), *rewritten])

    def compute_with(self, slice_runner: SliceRunner) -> None:
        """Replace the slice runner before the first step, for a strategy that has replaced the model's parameters."""
        self.slice_runner, self.evaluator.mutations = slice_runner, slice_runner.mutations
        self.state.begin()
        self._attach_auditor()

    def _attach_auditor(self) -> None:
        auditor = Auditor(
            process=self.process,
            slice_runner=self.slice_runner,
            batches=self.batches,
            state=self.state,
            hooks_read=hooks.names_in_hooks(self.module, self.all_callbacks) if self.has_hooks else None,
            total_batches=self.total_batches,
            is_exact=not self.findings["inexact"],
            is_custom=self._is_custom,
            runs_whole_step=self.runs_whole_step,
            tries_objective=not self.findings["is_sum_over_rows"],
            is_slicing_auto=self.is_slicing_auto,
        )
        self.slice_runner.auditing, self.evaluator.watching = auditor.around_step, auditor.around_slices
