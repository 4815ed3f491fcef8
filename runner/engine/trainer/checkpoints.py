"""When a run saves, what it adds to Lightning's checkpoint, and how it restores that."""

import math
import re
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from runner.engine.checkpoint import hparams, pickles, shard_files
from runner.engine.checkpoint.archives import OURS
from runner.engine.checkpoint.files import save
from runner.engine.checkpoint.restore import step_of
from runner.engine.device.randomness import own_randomness
from runner.engine.lightning.hooks import names_in
from runner.engine.networks.slicer import Slicer
from runner.engine.state import pruning
from runner.engine.trainer.between_steps import BetweenSteps
from runner.engine.trainer.schedules import kept_schedulers
from runner.engine.trainer.strategy import SlicedStrategy
from runner.errors import InputError, RunError, suggest
from runner.files import PARTIAL, flush, is_ours, ours, remove, rename
from runner.internals import lightning
from runner.internals.torch import own_part
from runner.migrations.module_attributes import restore_kept_schedulers
from runner.records.folder import (
    BEST,
    CHECKPOINTS,
    FORMAT,
    METRICS,
    remove_outdated_checkpoints,
    step_checkpoint,
    step_checkpoints,
)

# Unless the user counts steps: at an epoch's end once the first has passed, and anywhere once the second has.
MIN_INTERVAL_SECONDS = 10
MAX_INTERVAL_SECONDS = 300


class Checkpoints:
    def __init__(self, strategy: SlicedStrategy, slicer: Slicer | None) -> None:
        self.strategy, self.experiment, self.recorder = strategy, strategy.experiment, strategy.recorder
        self.process, self._slicer = strategy.process, slicer
        self.folder = Path(self.process.assignment.run_folder or self.recorder.save_dir)
        self.every = self.experiment.config["trainer"]["checkpoint_every_n_steps"]
        self.best: dict[str, Any] | None = None
        self.stopped_early = False
        self._saved: float | None = None
        self._began = time.monotonic()
        self._step = 0
        self._restored: dict[str, Any] | None = None
        """Our own part of the checkpoint. Lightning drops the rest once it has restored it."""

    def share_origin(self) -> int:
        """Give every replica what the leader starts from, and return its step."""
        origin, strategy = self.experiment.origin, self.strategy
        shared: dict[str, Any] = {"checkpoint": origin.checkpoint, "weights": origin.weights, "best": origin.best}
        origin.checkpoint = origin.weights = None
        shared = strategy.share_origin(shared)
        self.best = shared["best"]
        if shared["weights"] is not None:
            self.experiment.learner.model.load_state_dict(shared["weights"])
        if checkpoint := pickles.unpacked(shared["checkpoint"]):
            strategy.checkpoint, self._restored, self._step = checkpoint, checkpoint[OURS], step_of(checkpoint)
            self._updates = checkpoint["global_step"]
            pruning.fit_to(self.experiment.module, checkpoint["state_dict"], checkpoint[OURS].get("pruned", {}))
            self.stopped_early = checkpoint[OURS]["stopped_early"]
        return self._step

    def restore(self, trainer: pl.Trainer) -> None:
        """Restore the engine's state, after Lightning has restored its own. The run folder changes only then."""
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.filename == Path(BEST).stem:
                vars(callback)["file_exists"] = partial(_is_taken, callback, self.folder.resolve())
        learner = self.experiment.learner
        self.between_steps = BetweenSteps(trainer, learner.module, learner.model, learner.untracked)
        if self._restored is not None:
            self._restore_our_part(trainer, self._restored, self._step)
        if self.process.is_leader:
            self.process.emit("restored")
            self._recorded_run()
            self._forget_after(self._step)

    def _recorded_run(self) -> dict[str, Any]:
        """The run's id and settings, as the supervisor has recorded them."""
        return dict(self.process.shared("recorded", "waiting for the run's start to be recorded"))

    def _restore_our_part(self, trainer: pl.Trainer, state: dict[str, Any], step: int) -> None:
        schedule = self.experiment.accumulation_schedule
        lightning.move_to(trainer, schedule.batches_in(step), schedule.batches_per_epoch, self._updates)
        self.strategy.gradients.add(
            {name: one.to(self.experiment.device) for name, one in state.get("gradients", {}).items()}
        )
        self.process.at("resuming", step)
        self.best, self.recorder.samples = self.best or state["best"], state["samples"]
        self.recorder.totals.update(state["totals"])
        self.experiment.probes_model = state.get("probes_model", False)
        trainer.callback_metrics.update(state["callback_metrics"])
        # A whole step may have made or resized one. In a slice it is a cache, which fills again.
        restore_unstored_buffers(self.experiment.module, state["unstored_buffers"], may_add=bool(self._slicer))

    def restore_what_hooks_left(self) -> None:
        """Restore the attributes that hooks changed. This follows on_train_start, which often initialises them."""
        if self._slicer:
            self._at_start = self.experiment.state.snapshot()
            self._first_digests = self.experiment.state.digests_of_sampled(self._names_read())
        if self._restored is None:
            return
        state, self._restored = self._restored, None
        if state.get("pruned"):
            lightning.resume_pruning(self.experiment.module.trainer)
            pruning.restore(self.experiment.module, state["pruned"])
        if state.get("learner"):
            self.experiment.learner.restore(state["learner"])
        if state["layer_settings"]:
            self.experiment.state.apply(state["layer_settings"])
        self.between_steps.restore(state.get("between_steps"))
        if self._slicer and state.get("networks"):
            self._slicer.restore(state["networks"])
        restore_kept_schedulers(state, partial(kept_schedulers, self.experiment.state, self.experiment.module.trainer))

    def remaining_batches(self) -> list[int] | range:
        if self._restored:
            self.strategy.batches_done.restore(self._restored["batches_done"])
        return self.strategy.batches_done.remaining(self.experiment.total_batches)

    def is_time(self, step: int) -> bool:
        """Whether the leader's clock calls for a checkpoint after `step`. The others learn it with that step's sum."""
        if self.every or not self.process.is_leader:
            return False
        waited = time.monotonic() - (self._saved or self._began)
        ends_epoch = self.experiment.accumulation_schedule.batches_in(step) % self.experiment.plan.steps_per_epoch == 0
        return waited > MAX_INTERVAL_SECONDS or (ends_epoch and (self._saved is None or waited > MIN_INTERVAL_SECONDS))

    def due(self, step: int, wanted: bool) -> list[Path]:
        """The files to write after `step`. Every replica gets the same answer."""
        paths = [self.folder / CHECKPOINTS / BEST] if self._is_best(step) else []
        if wanted or (self.every and step % self.every == 0):
            paths.append(step_checkpoint(self.folder, step))
        return paths

    def save(self, trainer: pl.Trainer, paths: list[Path]) -> None:
        self.process.at("saving a checkpoint")
        checkpoint = lightning.dump(trainer)
        if not (self.process.is_leader or self.experiment.is_sharded):
            return
        self._refuse_non_finite(self.process.step)
        checkpoint[OURS] = self._state(trainer, checkpoint["state_dict"])
        checkpoint, with_objects = hparams.split_objects(checkpoint)
        if self.process.is_leader:
            flush(self.folder / METRICS)  # A checkpoint must not outlive the lines of the steps before it.
        if with_objects and (whole := self.strategy.whole(with_objects)):
            for path in paths:
                hparams.save_beside(whole, path)
        self.strategy.store(checkpoint, self.folder / CHECKPOINTS, partial(self._write, paths))
        if paths[-1].name != BEST:
            self._saved = time.monotonic()

    def present(self, trainer: pl.Trainer) -> dict[str, Any]:
        checkpoint = lightning.dump(trainer)
        if self.process.is_leader or self.experiment.is_sharded or self.process.regroups:
            checkpoint[OURS] = self._state(trainer, checkpoint["state_dict"])
        return hparams.split_objects(checkpoint)[0]

    def refuse_unsavable(self, trainer: pl.Trainer) -> None:
        """Try a checkpoint before step 1, so that an object that cannot be pickled costs no training."""
        before = self.experiment.state.snapshot() if self.experiment.has_hooks else None
        checkpoint: dict[str, Any] = {}
        with own_randomness(), suppress(Exception):
            checkpoint = lightning.dump(trainer)  # A hook may need what the first step makes.
        try:
            hparams.split_objects(checkpoint)
        except RunError as error:
            raise InputError(str(error)) from error
        if before:
            before.restore()

    def for_a_newcomer(self, trainer: pl.Trainer) -> dict[str, Any]:
        """The current state for a replica that joins, in the form that `share_origin` expects."""
        return {"checkpoint": self.present(trainer), "weights": None, "best": self.best}

    def _write(self, paths: list[Path], checkpoint: dict[str, Any]) -> None:
        """Write the files, and delete outdated ones. This runs on the leader, perhaps in another thread."""
        for path in paths:
            save(checkpoint, ours(path))
            if not self.experiment.is_sharded:
                self.process.at("saving a checkpoint")
        remove_outdated_checkpoints(self.folder, self.experiment.config["trainer"]["keep_checkpoints"])
        shard_files.remove_unused(self.folder / CHECKPOINTS)

    def _state(self, trainer: pl.Trainer, stored: dict[str, Any]) -> dict[str, Any]:
        experiment = self.experiment
        buffers = dict(experiment.module.named_buffers(remove_duplicate=False))
        return {
            "format": FORMAT,
            "run": self._recorded_run(),
            "step": self.process.step,
            "gradients": self.strategy.gradients.copies() if self._next_step_keeps_gradients() else {},
            "model_prefix": "" if experiment.learner.model is experiment.module else "model.",
            "samples": self.recorder.samples,
            "totals": dict(self.recorder.totals),
            "batches_done": self.strategy.batches_done.state(),
            "best": self.best,
            "learner": experiment.learner.state(),
            "stopped_early": trainer.should_stop,
            "callback_metrics": dict(trainer.callback_metrics),
            "unstored_buffers": {name: value for name, value in buffers.items() if name not in stored},
            "layer_settings": self._attributes(),
            "between_steps": self.between_steps.capture(self.experiment),
            "networks": self._slicer and self._slicer.state(),
            "pruned": pruning.capture(experiment.module) if self._slicer else {},
            "probes_model": experiment.probes_model,
        }

    def _attributes(self) -> dict[str, Any] | None:
        """What hooks and whole steps have changed, beside the weights."""
        experiment, state = self.experiment, self.experiment.state
        if not experiment.runs_whole_step:
            return state.capture() if experiment.has_hooks else None
        if not experiment.has_hooks:
            state.note_whole_steps()
        read = self._names_read()
        state.by_hooks |= {path: None for path, _ in sorted(state.digests_of_sampled(read) - self._first_digests)}
        captured = state.capture(without=() if experiment.has_hooks else state.by_steps)
        # A resumed run does again what the hooks at the start did, and gets its masks back.
        pruned = tuple(f"self.{name.rpartition('.')[0]}." for name in pruning.capture(experiment.module))
        lost = [path for path in state.uncarried(captured, self._at_start) if not path.startswith(pruned)]
        faults = dict.fromkeys(lost, "no checkpoint can hold; keep it as tensors and plain data")
        faults |= dict.fromkeys(state.shared_with_data(), "the data reads; a resumed run would get different batches")
        entries = state.snapshot().entries
        for path, fault in faults.items():
            root, *names = re.split(r"[.\[]", path)
            if root in ("self", "model") and (isinstance(entries[path].value, nn.Module) or read.intersection(names)):
                self.process.inexact(f"training changes {path}, which {fault}")
        return captured

    def _names_read(self) -> set[str]:
        layers = {type(layer): layer for layer in self.experiment.module.modules()}
        return names_in(list(layers.values()), ["training_step", "forward"])

    def _next_step_keeps_gradients(self) -> bool:
        """Whether gradients outlive a step: under manual optimization, and in an epoch that a callback adds."""
        experiment = self.experiment
        has_added_epoch = experiment.accumulation_schedule.epoch_of(experiment.total_steps) == experiment.epochs
        return not experiment.module.automatic_optimization or has_added_epoch

    def _is_best(self, step: int) -> bool:
        if not (results := self.recorder.validation):
            return False
        monitor = self.experiment.monitor
        value = results.get(monitor.name or "")
        if monitor.name and value is None:
            remedy = suggest(monitor.name, results)
            self.process.note(f"No best weights are kept: validation gives no task.monitor={monitor.name}. {remedy}")
        if not isinstance(value, int | float) or math.isnan(value):
            return False
        if self.best and not (value > self.best["value"] if monitor.higher_is_better else value < self.best["value"]):
            return False
        self.best = {"step": step, "metric": monitor.name, "value": value}
        return True

    def _refuse_non_finite(self, step: int) -> None:
        for name, weight in self.experiment.learner.model.named_parameters():
            if weight.requires_grad and not own_part(weight).isfinite().all():
                raise RunError(
                    f"The weights {name} are not finite after step {step}, so they were not saved.\nLower optimizer.lr."
                )

    def _forget_after(self, step: int) -> None:
        """Discard what a crashed attempt wrote after the step from which the run resumes."""
        self.recorder.forget_after(step)
        remove((self.folder / CHECKPOINTS).glob(f"*{PARTIAL}"))
        for path in step_checkpoints(self.folder):
            if path > step_checkpoint(self.folder, step):
                rename(path, path.with_suffix(".damaged"))
        shard_files.remove_unused(self.folder / CHECKPOINTS)


def restore_unstored_buffers(module: pl.LightningModule, saved: dict[str, Any], may_add: bool) -> None:
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for name, value in saved.items():
        if name in buffers and buffers[name].shape == value.shape:
            buffers[name].copy_(value)
        elif may_add:
            owner, _, key = name.rpartition(".")
            module.get_submodule(owner).register_buffer(key, value.to(module.device, copy=True), persistent=False)


def _is_taken(callback: ModelCheckpoint, folder: Path, name: str, trainer: pl.Trainer) -> bool:
    """Report the engine's files as existing, so that Lightning names a user's best.ckpt best-v1.ckpt."""
    path = Path(name).resolve()
    return type(callback).file_exists(callback, name, trainer) or (path.is_relative_to(folder) and is_ours(path))
