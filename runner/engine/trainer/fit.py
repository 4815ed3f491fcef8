"""Training and testing under a Lightning Trainer, and the results that the leader writes."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, Timer

from runner.engine.assembly import slicing
from runner.engine.assembly.batch_norm import batch_norm_rows
from runner.engine.assembly.live import Live
from runner.engine.checkpoint.files import save
from runner.engine.data.accumulation import StepPosition
from runner.engine.data.loader import Epochs, Work
from runner.engine.device.digests import digest_on_device, fingerprint
from runner.engine.device.randomness import generator_states, seed_all, set_generator_states
from runner.engine.lightning.callbacks import of_kind
from runner.engine.networks.graphs import NetworkExecutor
from runner.engine.networks.slicer import Slicer
from runner.engine.state import pruning
from runner.engine.state.optimizers import parameters_of
from runner.engine.state.plain import freeze, thaw
from runner.engine.trainer.checkpoints import Checkpoints
from runner.engine.trainer.consistency import EVERY_N_STEPS, compare_replicas
from runner.engine.trainer.profiling import profiled
from runner.engine.trainer.schedules import save_before_validation, take_over_plateau
from runner.engine.trainer.setup import make_trainer
from runner.engine.trainer.sliced_step import SlicedStep, SlicedStepWithHooks
from runner.engine.trainer.strategy import SlicedStrategy
from runner.engine.trainer.whole_step import WholeStep
from runner.errors import InputError
from runner.files import ours
from runner.internals import lightning
from runner.records.folder import WEIGHTS
from runner.records.outputs import write_table
from runner.schedule import is_audited
from runner.seeds import Purpose, derive

COUNTED_BATCHES = 16


class Interrupted(Exception):
    pass


def fit(strategy: SlicedStrategy) -> None:
    """Run the strategy's experiment to its end, or to an interruption."""
    try:
        Fit(strategy).run()
    finally:  # The line before a failure may explain it.
        strategy.recorder.flush(may_wait=False)


class Fit:
    """The `Driver` of Lightning's loops."""

    def __init__(self, strategy: SlicedStrategy) -> None:
        self.strategy, self.experiment, self.process = strategy, strategy.experiment, strategy.process
        self.recorder, self.evaluation, experiment = strategy.recorder, strategy.evaluation, strategy.experiment
        self._schedule = experiment.accumulation_schedule
        self._slicer: Slicer | None = None
        if experiment.runs_whole_step:
            rows = batch_norm_rows(experiment.module, experiment.config, experiment.recipe)
            self._slicer = Slicer(experiment.module, strategy.slice_runner.parameters, strategy, rows)
            if isinstance(executor := strategy.slice_runner.executor, NetworkExecutor):
                self._slicer.make_call = executor.make_call
        self.checkpoints = Checkpoints(strategy, self._slicer)
        strategy.local_flags = self._local_flags
        self._undo: Callable[[], None] | None = None
        self._validated_weights: str | None = None
        self._obstacle: str | None = None

    def run(self) -> None:
        experiment, strategy, evaluation = self.experiment, self.strategy, self.evaluation
        self.process.at("setting up the Trainer")
        self.first_step = self.checkpoints.share_origin()
        self.trainer = trainer = make_trainer(strategy, is_resumed=bool(self.first_step))
        lightning.install(trainer, self)
        self._next_batch = self._schedule.batches_in(self.first_step)
        """The next batch's number, which counts from 0 through all epochs."""
        self._works = Epochs(strategy.stream(self.checkpoints.remaining_batches()), experiment.plan.steps_per_epoch)
        validation = evaluation.loaders(evaluation.validated)
        # ModelCheckpoint never deletes the file that a fit was resumed from.
        path = ((experiment.live and experiment.live.ckpt_path) or "resumed") if strategy.checkpoint else None
        try:
            with profiled(experiment):
                trainer.fit(experiment.module, self._works, validation, ckpt_path=path)
        except Interrupted:
            strategy.finish_storing()
            return strategy.recording(lambda: self._report(complete=False))
        strategy.finish_storing()
        self._note_an_early_end()
        pruning.detach(experiment.module)
        if experiment.has_hooks and any(strategy.gather(self._validated_weights != self._weights_digest())):
            self.recorder.results = {}  # A hook has changed the weights at the end of training.
        if experiment.live and not self.process.assignment.mode.evaluates:
            return self._end_scripts_fit(experiment.live)
        trained = experiment.saved_state() if experiment.runs_whole_step else None
        if validation and not self.recorder.validation:
            trainer.validate(experiment.module, validation, verbose=False)
        if evaluation.tested:
            trainer.test(experiment.module, evaluation.loaders(evaluation.tested), verbose=False)
        if trained:  # No test row may reach the buffers in weights.pt.
            trained.restore()
        strategy.fetch_weights()
        compare_replicas(strategy, self.process.step)
        strategy.recording(self._save_results)

    def after_restore(self) -> None:
        trainer = self.trainer
        self.checkpoints.restore(trainer)
        trainer.should_stop = self.checkpoints.stopped_early
        self._feed_plateau = take_over_plateau(self.experiment, trainer)
        compare_replicas(self.strategy, self.first_step)
        # An installed package may add callbacks.
        needs_hooks = self.experiment.has_hooks or trainer.callbacks or not self._clips_all_by_norm()  # type: ignore[attr-defined]
        self._step: SlicedStep | WholeStep
        if self._slicer:
            self._step = WholeStep(trainer, self.strategy, self._slicer)
            self.experiment.draw_loader_seeds("train", is_first=True)
        else:
            self._step = (SlicedStepWithHooks if needs_hooks else SlicedStep)(trainer, self.strategy)

    def after_start_hooks(self) -> None:
        self.checkpoints.restore_what_hooks_left()
        if self.first_step:
            self.trainer.accumulate_grad_batches = self._schedule.place(self._next_batch - 1).accumulation
            if averaging := of_kind(self.experiment.all_callbacks, StochasticWeightAveraging):
                lightning.resume_averaging(averaging, self.trainer)
        self.strategy.begin_training()
        if not self.first_step and self.experiment.total_steps:
            self.checkpoints.refuse_unsavable(self.trainer)

    def train_batch(self, work: Work, index: int) -> None:
        self._position = position = self._next_position()
        if not self._step.before_batch(work, position):
            self._skip_to_the_epochs_end(work)
            lightning.end_epoch_early(self.trainer)
        self.process.at("starting a step", step=position.step)
        self.recorder.health.wants_norm = self._is_sure_to_be_logged()
        self._step.train(work, position)
        lightning.count_batch(self.trainer)
        self._step.after_batch(work)
        if position.step == min(COUNTED_BATCHES, self.experiment.total_steps) and self.experiment.is_slicing_auto:
            self._refuse_too_few_updates(position.step)
        if self.experiment.probes_model and position.ends_step and is_audited(position.step):
            self._probe_model(work)

    def validates(self) -> bool:
        if not self.evaluation.validated:
            return False
        experiment = self.experiment
        is_last, is_due = self._is_last_step() or self._pauses(), self._is_validation_due()
        if experiment.live and not self._pauses():  # Lightning validates out of turn only where it was asked to stop.
            is_last &= self.trainer.should_stop
        if is_due and experiment.runs_whole_step:
            experiment.draw_loader_seeds("val")
        if (
            is_last
            and not is_due
            and (experiment.has_hooks or experiment.runs_whole_step)
            and not self.trainer.should_stop
        ):
            # A longer run does not validate here, and this one may yet be made longer.
            self.strategy.fetch_weights()
            self._undo = save_before_validation(experiment, self.trainer)
        return is_last or is_due

    def after_validation(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo()
        if self.evaluation.validated and self._is_validation_due():
            self._feed_plateau()
        if self.recorder.results and self.experiment.has_hooks:
            self._validated_weights = self._weights_digest()

    def end_step(self) -> None:
        step, last, flags = self.process.step, self._is_last_step(), self.strategy.flags
        if not (self._position.ends_step or last) or step != self._position.step:
            return
        flags = {*flags, "stop"} if self._pauses() else flags
        if tracer := self.experiment.slice_runner.tracer:  # Before a difference between replicas can end the run.
            self.strategy.fetch_weights()
            tracer.weights(step, self.strategy.whole_tensor)
        self.recorder.end_step(step, last, self.strategy.logged_now)
        if self.recorder.results and self.experiment.has_hooks:  # One may have logged on replica 0 alone.
            self.recorder.results = self.strategy.broadcast(self.recorder.results)
        paths = self.checkpoints.due(step, wanted=last or bool(flags or self._obstacle))
        if paths:
            self.recorder.flush()
            self.strategy.check_graphs()
        if paths or step % EVERY_N_STEPS == 0:
            compare_replicas(self.strategy, step)
        if paths:
            self.strategy.recording(lambda: self.checkpoints.save(self.trainer, paths))
        if self._obstacle and not last:
            self.strategy.finish_storing()
            self.strategy.barrier()  # The first replica to fail ends the run.
            raise InputError(
                f"After step {step} the model {self._obstacle}, so its slices may no longer add up to the whole batch. "
                "The run was saved and stopped.\n"
                "Start a new run with batch.slicing=networks. A resume would go on in slices."
            )
        if "stop" in flags and not last:
            raise Interrupted
        if not last:
            self.strategy.between_steps(lambda: self.checkpoints.for_a_newcomer(self.trainer))

    def _weights_digest(self) -> str:
        self.strategy.fetch_weights()
        return digest_on_device(self.experiment.module.state_dict())

    def _is_validation_due(self) -> bool:
        settings, position = self.experiment.config["trainer"], self._position
        batches = self._schedule.batches_per_epoch
        if every := settings["validate_every_n_steps"]:
            return position.ends_step and position.step % every == 0
        epochs, interval = settings["check_val_every_n_epoch"], settings["val_check_interval"] or batches
        if isinstance(interval, float):
            interval = max(1, int(batches * interval))
        if epochs is None or interval > batches:  # Batches are then counted through the epochs.
            return self._next_batch % interval == 0
        return (position.epoch + 1) % epochs == 0 and (position.batch_idx + 1) % interval == 0

    def _refuse_too_few_updates(self, batches: int) -> None:
        """Refuse trainer.max_steps for a step that accumulates by hand, since the run plans only one batch per step."""
        trainer, is_manual = self.trainer, not self.experiment.module.automatic_optimization
        epochs, planned = self.experiment.config["trainer"]["max_epochs"], self.experiment.total_steps
        ends_by_epochs = bool(epochs) and 0 < epochs * self._schedule.batches_per_epoch <= planned
        if is_manual and trainer.max_steps == planned and not ends_by_epochs and trainer.global_step <= batches * 3 / 4:
            raise InputError(
                f"trainer.max_steps={trainer.max_steps} would end the run after as many batches, short of as many "
                f"updates: training_step has made {trainer.global_step} in {batches} batches.\n"
                "Set trainer.max_steps=null, and give the length in trainer.max_epochs and trainer.limit_train_batches."
            )

    def _is_sure_to_be_logged(self) -> bool:
        is_regular = self._position.step % self.experiment.config["trainer"]["log_every_n_steps"] == 0
        is_last = self._next_batch >= self.experiment.total_batches
        return is_regular or is_last or bool(self.evaluation.validated and self._is_validation_due())

    def _probe_model(self, work: Work) -> None:
        experiment = self.experiment
        if not experiment.is_sharded and len(work.slices) > 1:
            found = slicing.later_obstacle(experiment.slice_runner, experiment.batches, work)
            self._obstacle = next(filter(None, self.strategy.gather(found)), None)

    def _next_position(self) -> StepPosition:
        position, self._next_batch = self._schedule.place(self._next_batch), self._next_batch + 1
        if self.trainer.accumulate_grad_batches != position.accumulation:
            raise InputError(
                f"A hook has set trainer.accumulate_grad_batches={self.trainer.accumulate_grad_batches}, and the steps "
                "of a run are planned at its start.\nUse the callback GradientAccumulationScheduler."
            )
        return position._replace(learns=False) if lightning.skips_backward(self.trainer) else position

    def _skip_to_the_epochs_end(self, work: Work) -> None:
        """Skip the epoch's remaining batches, after on_train_batch_start returned -1. They keep their step numbers."""
        if not self.experiment.hooks_reach_slices:
            self.process.inexact("a hook skips batches, which the workers' global_step still counts")
        left = min(
            -self._next_batch % self._schedule.batches_per_epoch, self.experiment.total_batches - self._next_batch
        )
        for skipped in (work, *islice(self._works, left)):
            self.strategy.batches_done.add(skipped.number)
        self._next_batch += left

    def _clips_all_by_norm(self) -> bool:
        if not self.trainer.gradient_clip_val:
            return True
        trained = {weight for weight in self.experiment.module.parameters() if weight.requires_grad}
        return self.trainer.gradient_clip_algorithm is None and trained <= set(parameters_of(*self.trainer.optimizers))

    def _local_flags(self) -> set[str]:
        if self.process.stopping:
            return {"stop"}
        return {"save"} if self.checkpoints.is_time(self.process.step) else set()

    def _is_last_step(self) -> bool:
        trainer = self.trainer
        if self.experiment.has_hooks:  # One of them may have asked this replica alone to stop.
            trainer.should_stop = self.strategy.reduce_boolean_decision(trainer.should_stop, all=False)
        is_stopped = trainer.should_stop and lightning.may_stop(trainer)
        return (
            is_stopped
            or self._next_batch >= self.experiment.total_batches
            or 0 <= trainer.max_steps <= trainer.global_step
        )

    def _pauses(self) -> bool:
        """Whether the run has reached a sweep's rung, where it validates, saves and stops."""
        share, position = self.process.assignment.mode.pause_at, self._position
        return (
            share is not None and position.ends_step and position.step >= math.ceil(share * self.experiment.total_steps)
        )

    def _end_scripts_fit(self, live: Live) -> None:
        """End a script's fit without a test. Every replica returns to the script with the same generator states."""
        experiment, strategy = self.experiment, self.strategy
        strategy.fetch_weights()
        compare_replicas(strategy, self.process.step)
        if not experiment.runs_whole_step:
            seed_all(derive(experiment.config["seed"], Purpose.UPDATE, self.process.step + 1), experiment.device)
        set_generator_states(thaw(strategy.broadcast(freeze(generator_states())), torch.device("cpu")))
        ended = strategy.whole({**self.checkpoints.present(self.trainer), "state_dict": {}})
        live.end(ended if self.process.is_leader else None, *self._save_results())

    def _save_results(self) -> tuple[Mapping[str, Any] | None, str | None]:
        """Save the weights, predictions and metrics. The leader returns the weights and their fingerprint."""
        self.process.at("saving the weights")
        weights = self.strategy.final_weights()
        if not self.process.is_leader or weights is None:
            return None, None
        self._save_predictions()
        metrics = {name: value for results in self.recorder.results.values() for name, value in results.items()}
        self.process.at("saving the weights")
        save(weights, ours(self.checkpoints.folder / WEIGHTS))
        self._report(complete=True, fingerprint=(saved := fingerprint(weights)), metrics=metrics)
        return weights, saved

    def _note_an_early_end(self) -> None:
        trainer, timer = self.trainer, of_kind(self.experiment.all_callbacks, Timer)
        if timer and trainer.should_stop and (left := timer.time_remaining()) is not None and left <= 0:
            self.process.inexact(f"a time limit stopped it at step {self.process.step}, which depends on its speed")
        is_manual = not self.experiment.module.automatic_optimization
        if is_manual and not trainer.should_stop and trainer.global_step < trainer.max_steps <= self.process.step:
            self.process.note(
                f"trainer.max_steps={trainer.max_steps} ended the run after as many batches, in which the step made "
                f"only {trainer.global_step} updates. Lightning would go on: raise it, or set trainer.max_epochs."
            )

    def _save_predictions(self) -> None:
        if columns := self.experiment.evaluator.predictions:
            self.process.at("saving the predictions")
            rows = ([number, *row] for number, row in enumerate(zip(*columns.values(), strict=True)))
            write_table(Path(str(self.process.assignment.mode.predictions)), ["row", *columns], rows)

    def _report(self, complete: bool, **results: Any) -> None:
        if not self.process.is_leader:
            return
        summary = {
            "steps": self.process.step,
            "samples": self.recorder.samples,
            "replica_rows": dict(sorted(self.recorder.replica_rows.items())),
            "best": self.checkpoints.best,
        }
        summary |= {**results, **self.recorder.totals, **self.strategy.summary()}
        self.process.emit("result", complete=complete, summary=summary)
