"""A user's LightningModule as what the engine trains. Its training step is called once, or once for each slice."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torchmetrics import MetricTracker

from runner.comm.wire import as_received
from runner.contracts import Measure
from runner.engine.data.splits import kind_of, number_of
from runner.engine.lightning import hooks
from runner.engine.lightning.effects.attributes import engine_attributes
from runner.engine.lightning.effects.side_effects import SideEffects, SliceEffects
from runner.engine.lightning.preparing import prepare_once
from runner.engine.lightning.replacements import replace
from runner.engine.lightning.trainer_proxy import TrainerProxy
from runner.engine.step.reports import Report
from runner.errors import InputError
from runner.internals.lightning import trainer_of
from runner.runtime.process import Process

# The step that evaluates each kind of split.
STEPS = {"train": "validation_step", "val": "validation_step", "test": "test_step"}


def is_lightning(model: nn.Module) -> bool:
    return isinstance(model, LightningModule) and hooks.overrides(model, "training_step")


class LightningLearner:
    summed = keeps_outputs = evaluates_in_order = gave_loss_weight = False
    output: Any = None
    on_logged: Callable[..., None] | None = None
    """Is told whether the steps were training, and what `merge_reports` returns."""

    def __init__(
        self, module: LightningModule, proxy: TrainerProxy, process: Process, splits: Collection[str], is_set_up: bool
    ) -> None:
        hooks.refuse_unservable(module)
        self.module, self.proxy, self.process, self._splits = module, proxy, process, splits
        self.model: nn.Module = module
        vars(proxy).update(model=module, lightning_module=module)
        self.has_hooks = any(hooks.overrides(module, name) for name in hooks.BETWEEN_STEPS)
        self._has_own_backward = hooks.overrides(module, "backward")
        module.trainer = None
        # A worker has no Trainer to call these, and a second call might build the layers again.
        with self.behind_proxy():
            if not is_set_up:
                prepare_once(module)
                module.setup("fit")
            module.configure_model()
            made: Any = module.configure_callbacks()
        self.callbacks = list(made) if isinstance(made, Sequence) else [] if made is None else [made]
        for name in ("prepare_data", "setup", "configure_model"):
            if hooks.overrides(module, name):
                replace(module, name)
        replace(module, "configure_callbacks", lambda: self.callbacks)
        self._takes_index = {
            name: len(inspect.signature(getattr(module, name)).parameters) > 1
            for name in ("training_step", "validation_step", "test_step", "predict_step")
        }
        self._transferred: Any = None
        """The last batch that was evaluated or given to a hook, as the module's transfer hooks left it."""
        self._strays: set[str] = set()
        self.effects = SideEffects(module, self._report_stray)
        for name in ("on_train_epoch_end", "on_validation_end", "on_test_end"):
            replace(module, name, partial(self._then_reset_metrics, getattr(module, name), "train" in name))

    @contextmanager
    def behind_proxy(self, split: str = "train", is_in_slice: bool = False) -> Iterator[None]:
        proxy, step = self.proxy, self.process.step
        proxy.real, proxy.is_in_slice = trainer_of(self.module), is_in_slice
        proxy.split = "sanity" if proxy.real and proxy.real.sanity_checking else split
        # Lightning counts the updates that are done, and `step` includes the one that is being computed.
        proxy.place = max(0, step - 1) if split == "train" else step, proxy.accumulation_schedule.epoch_of(step)
        self.module.trainer = proxy  # type: ignore[assignment]
        try:
            yield
        finally:
            self.module.trainer = proxy.real

    def can_score(self, split: str) -> bool:
        return hooks.overrides(self.module, STEPS[kind_of(split)])

    def measure(self, batch: Any, index: int, rows: int) -> Measure:
        return self._run("training_step", "train", batch, index, rows)

    def run_whole(self, batch: Any, index: int, rows: int) -> tuple[Any, Measure]:
        with self.behind_proxy(), self.effects.of_whole_step(rows) as effects:
            output = self._call("training_step", batch, index)
        self._note_requests(effects.extra)
        self._transferred = None
        loss = output.get("loss") if isinstance(output, Mapping) else output
        return output, self._measure_of(loss, rows, effects, must_be_loss=output is not None)

    def backward(self, loss: Tensor, gradient: Tensor) -> None:
        if not self._has_own_backward:
            return loss.backward(gradient)
        with self.behind_proxy(is_in_slice=True):
            self.module.backward(loss * gradient)

    def evaluate(self, batch: Any, index: int, rows: int, split: str) -> Measure:
        return self._run(STEPS[kind_of(split)], split, batch, index, rows)

    def transferred(self, batch: Any, split: str) -> Any:
        with self.behind_proxy(kind_of(split)):
            self._transferred = self._transfer(batch, number_of(split))
        return self._transferred

    def predict(self, batch: Any) -> Mapping[str, Sequence[Any]]:
        """Predict the slice that was just evaluated. Transfer hooks often work in place, so they are not run again."""
        batch = self._transferred
        if not hooks.overrides(self.module, "predict_step") and isinstance(batch, list | tuple):
            batch = batch[0]  # The default step would hand the targets to forward, too.
        with self.behind_proxy("test"):
            output = self._call("predict_step", batch, 0)
        columns = output if isinstance(output, Mapping) else {"prediction": output}
        return {name: column.tolist() if isinstance(column, Tensor) else column for name, column in columns.items()}

    def merge_reports(
        self, split: str | None, reports: Sequence[Report], ends_epoch: bool = True
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if any("stops" in report.extra for report in reports):
            self.module.trainer.should_stop = True
        logged = self.effects.merge_reports(reports, split is None, ends_epoch)
        if self.on_logged:
            self.on_logged(split is None, *logged)
        return logged

    def roots(self) -> Mapping[str, Any]:
        return {"self": self.module}

    def untracked(self, owner: Any) -> Collection[str]:
        if isinstance(owner, MetricTracker):  # `effects` carries the metrics that it adds.
            return vars(owner).keys()
        return {*engine_attributes(owner), *self.effects.lists} if owner is self.module else engine_attributes(owner)

    def state(self) -> dict[str, Any] | None:
        return self.effects.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.effects.restore(state)

    def _then_reset_metrics(self, hook: Callable[[], None], training: bool) -> None:
        hook()
        self.effects.reset_metrics(training)

    def _run(self, step: str, split: str, batch: Any, index: int, rows: int) -> Measure:
        training, loader = step == "training_step", number_of(split)
        kind = "train" if training else "test" if kind_of(split) == "test" else "val"
        is_one_of_several = f"{kind_of(split)}_1" in self._splits
        suffix = f"/dataloader_idx_{loader}" if is_one_of_several else ""
        in_order = self.evaluates_in_order and not training
        with self.behind_proxy(kind, training), self.effects.of_slice(training, rows, suffix, in_order) as effects:
            if training or batch is not self._transferred:
                batch = self._transfer(batch, loader)
            self._transferred = None if training else batch
            indices = (index, loader) if is_one_of_several else (index,)
            output = self._call(step, batch, *indices)
        self._note_requests(effects.extra)
        self.output = None if training else output
        if training and self.keeps_outputs and isinstance(output, Mapping):
            effects.extra["outputs"] = self._sendable(output)
        loss: Any = output
        weight: Tensor | float = rows
        if isinstance(output, Mapping):
            loss, weight = output.get("loss"), output.get("loss_weight", rows)
            self.gave_loss_weight |= training and "loss_weight" in output
        if not training:  # It may return anything, and often only logs its loss.
            logged = (effects.logged.get(name) for name in (f"{kind}/loss{suffix}", f"{kind}_loss{suffix}"))
            loss = next((torch.as_tensor(value) for value in logged if value is not None), loss)
        return self._measure_of(loss, weight, effects, must_be_loss=training and output is not None)

    def _measure_of(self, loss: Any, weight: Tensor | float, effects: SliceEffects, must_be_loss: bool) -> Measure:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            weight = weight.detach() if isinstance(weight, Tensor) else weight
            return Measure(loss.reshape(()) * weight, weight, effects.logged, effects.extra)
        if must_be_loss and self.module.automatic_optimization:
            raise InputError("training_step must return one loss, a mapping that holds it under 'loss', or None.")
        return Measure(torch.zeros((), device=self.module.device), 0, effects.logged, effects.extra)

    def _transfer(self, batch: Any, loader: int) -> Any:
        module = self.module
        batch = module.on_before_batch_transfer(batch, loader)
        if module.device.type != "cpu" or hooks.overrides(module, "transfer_batch_to_device"):
            batch = module.transfer_batch_to_device(batch, module.device, loader)
        return module.on_after_batch_transfer(batch, loader)

    def _call(self, step: str, batch: Any, *indices: int) -> Any:
        method = getattr(self.module, step)
        return method(batch, *indices) if self._takes_index[step] else method(batch)

    def _note_requests(self, extra: dict[str, Any]) -> None:
        """Record a slice's request to stop, and refuse its changes to the optimizer's settings."""
        proxy = self.proxy
        if proxy.wants_to_stop:
            extra["stops"], proxy.wants_to_stop = True, False
        rates, proxy.rates = proxy.rates, None
        if rates and rates.have_changed():
            raise InputError(
                "training_step changes the optimizer's settings, which every slice would do again.\n"
                "Set batch.slicing=networks, or change them in a hook such as on_train_batch_start."
            )

    def _sendable(self, output: Mapping[str, Any]) -> dict[str, Any]:
        kept = {}
        for name, value in output.items():
            try:
                kept[name] = as_received(value)
            except TypeError as error:
                self.process.note(f"Hooks do not get the {name} that training_step returns. {error}")
        return kept

    def _report_stray(self, name: str) -> None:
        if name not in self._strays:
            self._strays.add(name)
            self.process.inexact(
                f"a step removes or replaces items of self.{name}, which each process then keeps for itself; "
                "use a buffer, or only append to the list"
            )
