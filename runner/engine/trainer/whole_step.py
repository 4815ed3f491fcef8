"""A training step under batch.slicing=networks. Every replica runs it once, through Lightning's own optimization."""

import math
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor
from torch.optim import Optimizer

from runner.contracts import Measure
from runner.engine.data.accumulation import StepPosition
from runner.engine.data.loader import Work
from runner.engine.device.determinism import is_repeatable
from runner.engine.device.digests import digest
from runner.engine.device.memory import peak_memory
from runner.engine.device.randomness import generator_states, own_randomness, set_generator_states
from runner.engine.lightning import whole_batch
from runner.engine.networks.sliced_call import exchange
from runner.engine.networks.slicer import Slicer
from runner.engine.state.calls import replace_tensors
from runner.engine.state.plain import NotPlain, freeze, thaw
from runner.engine.step import divergence, reports
from runner.engine.step.logger_calls import SliceCalls
from runner.engine.step.reports import Report
from runner.engine.trainer.consistency import compare_frozen, compare_replicas
from runner.engine.trainer.strategy import SlicedStrategy
from runner.errors import RunError
from runner.internals import lightning
from runner.schedule import is_audited
from runner.text import first_few

CPU = torch.device("cpu")
# Below this share of sliced parameters, further replicas gain little.
USEFUL_SHARE = 0.5


class WholeStep:
    def __init__(self, trainer: pl.Trainer, strategy: SlicedStrategy, slicer: Slicer) -> None:
        self._trainer, self._strategy, self._slicer = trainer, strategy, slicer
        self._experiment, self._process = strategy.experiment, strategy.process
        self._is_first = True
        strategy.run_step, strategy.on_backward = self._training_step, lambda loss: self._losses.append(loss.detach())
        lightning.watch_gradients(trainer, self._record_norms)

    def before_batch(self, work: Work, position: StepPosition) -> bool:
        """Returns whether the epoch goes on."""
        experiment, strategy = self._experiment, self._strategy
        self._work, strategy.recorder.batch_rows = work, work.rows
        if position.batch_idx == 0 and position.epoch:
            experiment.draw_loader_seeds("train")
        with own_randomness(), strategy.slice_runner.auditing(work, strategy.held(len(work.slices))):
            batch = experiment.precision.prepare(self._fetch(work))
        if experiment.has_hooks and strategy.world_size > 1:
            strategy.repeatable(self._sync_with_leader)
        self._batch = whole_batch.with_its_plan(experiment.learner.transferred(batch, "train"), work)
        lightning.begin_logging(self._trainer, self._batch)
        return lightning.call_hook(self._trainer, "on_train_batch_start", self._batch, position.batch_idx) != -1

    def train(self, work: Work, position: StepPosition) -> None:
        experiment, strategy = self._experiment, self._strategy
        self._process.at("computing a step")
        if tracer := strategy.slice_runner.tracer:
            tracer.begin_slice(work.number + 1, 0, self._batch)
        self._losses: list[Tensor] = []
        self._measure = Measure(torch.zeros(()), 0)
        # Lightning runs `_training_step`, the backward pass, clipping and the optimizer's update.
        self._outputs = lightning.optimize(self._trainer, self._batch, position.batch_idx)
        measure = self._measure
        if self._losses and not experiment.module.automatic_optimization and not measure.weight:
            # For the record, since such a step seldom returns a loss.
            loss = torch.stack([loss.double().sum() for loss in self._losses]).sum()
            measure = measure._replace(loss=loss * work.rows, weight=work.rows)
        if tracer:
            weights = strategy.slice_runner.parameters.items()
            tracer.end_slice(measure, {name: one.grad for name, one in weights if one.grad is not None}, {})
        read_report = reports.start_reading([(0, work.rows, measure)], 0)
        work.meanwhile()
        self._record(work, position, *read_report())
        if experiment.module.automatic_optimization:
            lightning.step_schedulers(self._trainer)

    def after_batch(self, work: Work) -> None:
        outputs, batch, self._outputs, self._batch = self._outputs, self._batch, None, None
        lightning.call_hook(self._trainer, "on_train_batch_end", outputs, batch, work.index_in_epoch)
        lightning.end_logging(self._trainer)

    def _training_step(self, batch: Any, index: int) -> Any:
        experiment, work = self._experiment, self._work
        probes_again = is_audited(work.number + 1) or (experiment.has_hooks and index == 0)
        # Every replica runs the step's rank_zero_only code, except in a script, whose loggers would write duplicates.
        if not experiment.live:
            rank_zero_only.rank = 0  # type: ignore[attr-defined]
        try:
            with self._slicer.slicing(work, probes_again), experiment.precision.computing(), SliceCalls(True) as calls:
                output, measure = experiment.learner.run_whole(batch, index, work.rows)
        finally:
            rank_zero_only.rank = self._strategy.global_rank  # type: ignore[attr-defined]
        self._measure = calls.added_to(measure.detached())
        return output

    def _record_norms(self, optimizer: Optimizer, is_scaled: bool) -> None:
        self._strategy.recorder.health.add_optimizer(optimizer, self._experiment.precision.scale if is_scaled else 1)

    def _fetch(self, work: Work) -> Any:
        """Each replica reads the rows of its own slices, and gets the others' if they are tensors and plain data.

        If the data set can be read in bulk, each replica reads the whole batch instead.
        """
        batches, strategy = self._experiment.batches, self._strategy
        self._process.at("reading a batch")
        if batches.split.is_read_in_bulk:
            return batches.whole(work)
        items: dict[int, Any] = {}
        filled = [index for index, rows in enumerate(work.slices) if len(rows)]

        def share() -> list[Any]:
            held, ours = strategy.held(len(work.slices)), []
            items.update({index: work.batch(index) for index in filled if index in held and index not in items})
            with suppress(NotPlain):
                ours = [[index, freeze(items[index])] for index in filled if index in held]
            return exchange(strategy, "the batch", ours)

        if strategy.world_size > 1 and not batches.is_sequential:
            theirs = [pair for message in strategy.repeatable(share) for pair in message]
            items |= {index: thaw(frozen, CPU) for index, frozen in theirs if index not in items}
        batch = batches.whole(work, [items[index] if index in items else work.batch(index) for index in filled])
        # Rows that have crossed between replicas have lost their strides.
        return replace_tensors(batch, lambda tensor: tensor.contiguous() if tensor.layout == torch.strided else tensor)

    def _sync_with_leader(self) -> None:
        """Give all replicas the leader's generator states, since a hook may have drawn numbers on replica 0 alone."""
        strategy, states = self._strategy, generator_states()
        compare_frozen(strategy)
        marks = exchange(strategy, "the generators", [digest([*states[:2], *states[3:]]), hash(states[2][1])])
        if marks.count(marks[0]) < len(marks):
            set_generator_states(thaw(strategy.broadcast(freeze(states)), CPU))

    def _record(self, work: Work, position: StepPosition, report: Report) -> None:
        strategy, peak = self._strategy, peak_memory(self._experiment.device)
        ours = [repr(report.loss), list(strategy.local_flags()), self._process.member.rank, peak]

        def agree() -> list[Any]:
            held = strategy.held(len(work.slices))
            return exchange(strategy, "the end of the step", [*ours, sum(len(work.slices[index]) for index in held)])

        losses, flags, ranks, peaks, rows = zip(*strategy.repeatable(agree), strict=True)
        strategy.flags = {flag for theirs in flags for flag in theirs}
        if len(set(losses)) > 1:
            self._handle_different_losses(position.step, losses)
        if not math.isfinite(report.loss):
            divergence.check_weights(position.step, work, report.loss, strategy.slice_runner.parameters)
        # Each replica's rows count as its own, and the first report has the loss and all that was logged.
        others = [Report(0, rank, count, 0.0, 0.0, {}, {}) for rank, count in zip(ranks, rows, strict=True) if count]
        first = report._replace(replica=others[0].replica, rows=others[0].rows, peak_memory=max(peaks))
        strategy.batches_done.add(work.number)
        strategy.recorder.add_batch(self._trainer, [first, *others[1:]], position)
        if self._is_first and self._process.is_leader and len(work.slices) > 1:
            self._describe()
        self._is_first = False

    def _handle_different_losses(self, step: int, losses: tuple[str, ...]) -> None:
        if not is_repeatable(self._experiment.device):
            return compare_replicas(self._strategy, step)
        odd = next(rank for rank, loss in enumerate(losses) if loss != losses[0])
        raise RunError(
            f"At step {step}, replica {odd} computed a different loss from replica 0, though both run the same step on "
            "the same batch.\nLook for a generator that has no seed, a clock, or state that depends on the rank."
        )

    def _describe(self) -> None:
        slicer, weights = self._slicer, self._strategy.slice_runner.parameters.values()
        share = sum(map(Tensor.numel, slicer.sliced)) / max(1, sum(map(Tensor.numel, weights)))
        self._process.emit("summary", values={"sliced_parameters": share})
        text = f"The networks that are computed in slices hold {share:.0%} of the parameters."
        if self._strategy.world_size > 1 and share < USEFUL_SHARE:
            causes = [f"{name.removeprefix('model.')} {cause}" for name, cause in slicer.obstacles.items()]
            self._process.note(
                f"{text} Every replica computes the rest{f' ({first_few(causes)})' if causes else ''}.\n"
                "If the loss is a weighted sum over independent rows, batch.slicing=step shares all of the work."
            )
        else:
            self._process.emit("say", text=text)
