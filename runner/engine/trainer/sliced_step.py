"""What the Trainer does around `train_step`."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch import Tensor
from torch.optim import Optimizer

from runner.engine.data.accumulation import StepPosition
from runner.engine.data.loader import Work
from runner.engine.device.digests import digest
from runner.engine.device.randomness import own_randomness, seed_all
from runner.engine.device.transfer import move_all, to_device
from runner.engine.lightning import whole_batch
from runner.engine.lightning.hooks import TRANSFER_HOOKS, overrides, takes
from runner.engine.state.calls import outline
from runner.engine.step.slice_runner import Contribution
from runner.engine.step.train_step import train_step
from runner.engine.trainer.recorder import mean_loss
from runner.engine.trainer.strategy import SlicedStrategy
from runner.errors import InputError
from runner.internals import lightning
from runner.seeds import Purpose, derive


class SlicedStep:
    """A step without hooks, which only records. Lightning's hook calls would cost more than a small model's step."""

    def __init__(self, trainer: pl.Trainer, strategy: SlicedStrategy) -> None:
        self.trainer, self.strategy, self.process = trainer, strategy, strategy.process
        self.max_norm = trainer.gradient_clip_val
        self.may_draw = not all(type(one).__module__.startswith("torch.optim.") for one in trainer.optimizers)
        """Whether code between the slices may draw from the global generators."""

    def before_batch(self, work: Work, position: StepPosition) -> bool:
        """Returns whether the epoch goes on."""
        self._position, self._is_recorded = position, False
        return True

    def train(self, work: Work, position: StepPosition) -> None:
        train_step(position, work, self.strategy, self.trainer.optimizers[0], self)
        lightning.step_schedulers(self.trainer)

    def after_sum(self, work: Work, total: Contribution) -> Tensor:
        self.process.at("updating the weights")
        strategy, position = self.strategy, self._position
        if self.may_draw:  # The generators now hold the state of this replica's last slice.
            seed = derive(strategy.experiment.config["seed"], Purpose.UPDATE, position.step)
            seed_all(seed if position.begins_step else derive(seed, position.batch_idx), strategy.experiment.device)
        if self._is_recorded:  # An optimizer such as LBFGS computes a batch several times.
            return mean_loss(total.reports)
        self._is_recorded = True
        strategy.batches_done.add(work.number)
        return strategy.recorder.add_batch(self.trainer, total.reports, position)

    def before_backward(self) -> None:
        pass

    def record_norms(self, known: dict[str, float] | None) -> None:
        self.strategy.recorder.health.add_norms(known, self.strategy.gradients.start_reading_norms)

    def after_backward(self) -> None:
        pass

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
        optimizer.step(closure=closure)  # type: ignore[arg-type]
        lightning.count_update(self.trainer)

    def after_batch(self, work: Work) -> None:
        pass


class SlicedStepWithHooks(SlicedStep):
    """Also calls the callbacks' and the module's hooks, in Lightning's order."""

    def __init__(self, trainer: pl.Trainer, strategy: SlicedStrategy) -> None:
        super().__init__(trainer, strategy)
        self.max_norm, self.may_draw = None, True
        self._loss: Tensor | None = None
        module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
        self._may_change_batch = takes(module, callbacks, "on_train_batch_start", 0)
        self._gives_batch = self._may_change_batch or takes(module, callbacks, "on_train_batch_end", 1)

    def before_batch(self, work: Work, position: StepPosition) -> bool:
        super().before_batch(work, position)
        self._loss, self.strategy.recorder.batch_rows = None, work.rows
        self._batch = batch = self._whole(work) if self._gives_batch else work
        before = digest(outline(batch)) if self._may_change_batch else None
        lightning.begin_logging(self.trainer, batch)
        goes_on = lightning.call_hook(self.trainer, "on_train_batch_start", batch, position.batch_idx) != -1
        if before and digest(outline(batch)) != before:
            self._train_on(batch, work)
        return goes_on

    def _whole(self, work: Work) -> Any:
        experiment = self.strategy.experiment
        with own_randomness():
            batch = experiment.precision.prepare(experiment.batches.whole(work))
            seed_all(derive(experiment.config["seed"], Purpose.FORWARD, work.number), experiment.device)
            return whole_batch.with_its_plan(experiment.learner.transferred(batch, "train"), work)

    def _train_on(self, batch: Any, work: Work) -> None:
        experiment = self.strategy.experiment
        if not experiment.hooks_reach_slices or any(overrides(experiment.module, name) for name in TRANSFER_HOOKS):
            raise InputError(
                "on_train_batch_start changes the batch, which here would not reach the slices.\n"
                "Change it in on_after_batch_transfer or in training_step."
            )
        work.replace(whole_batch.cut(batch, work))

    def after_sum(self, work: Work, total: Contribution) -> Tensor:
        loss = super().after_sum(work, total)
        self._loss = to_device(loss / self._position.accumulation, self.strategy.root_device)
        self._reports = total.reports
        return loss

    def before_backward(self) -> None:
        if self._position.begins_step and self._position.learns:
            lightning.zero_grad(self.trainer, self._position.batch_idx, self.trainer.optimizers[0])
        lightning.call_hook(self.trainer, "on_before_backward", self._loss)

    def after_backward(self) -> None:
        lightning.call_hook(self.trainer, "on_after_backward")

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Tensor]) -> None:
        lightning.optimizer_step(self.trainer, self._position.batch_idx, closure)
        if self._loss is None:
            raise InputError("optimizer_step did not call its closure. Pass that to optimizer.step, or call it.")

    def after_batch(self, work: Work) -> None:
        outputs = {**move_all(whole_batch.joined_outputs(self._reports), self.strategy.root_device), "loss": self._loss}
        lightning.call_hook(self.trainer, "on_train_batch_end", outputs, self._batch, self._position.batch_idx)
        lightning.end_logging(self.trainer)
