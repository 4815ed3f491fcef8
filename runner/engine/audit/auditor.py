"""When a process audits, and what it does with the findings."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from runner.engine.audit.objective import Objective
from runner.engine.audit.purity import Purity
from runner.engine.data.loader import Batches, Work
from runner.engine.device.memory import ran_out_of_memory
from runner.engine.device.randomness import own_randomness
from runner.engine.state.code import comes_from
from runner.engine.state.tracked import TrackedState
from runner.engine.step.dry_run import dry_run
from runner.engine.step.slice_runner import SliceRunner
from runner.errors import InputError, first_line
from runner.internals.torch import has_own_code
from runner.runtime.process import Process
from runner.schedule import is_audited
from runner.text import number


def has_custom_layers(module: nn.Module) -> bool:
    return any(map(_is_custom, module.modules()))


def _is_custom(layer: nn.Module) -> bool:
    """Whether the layer runs user code. Only such layers can mutate parameters unexpectedly, and need a guard."""
    return not comes_from(type(layer), "runner", "torch.nn", "torchmetrics") or has_own_code(layer)


@dataclass(eq=False, kw_only=True)
class Auditor:
    """Wraps every step and evaluation, to notice state that would make the result depend on the layout.

    Under batch.slicing=networks only the data is audited: all replicas run the step, and checkpoints save its effects.
    """

    process: Process
    slice_runner: SliceRunner
    batches: Batches
    state: TrackedState
    hooks_read: Collection[str] | None
    """The attribute names that hooks read, or None in a run without hooks."""
    total_batches: int
    is_exact: bool
    is_custom: bool
    runs_whole_step: bool
    tries_objective: bool
    is_slicing_auto: bool

    def __post_init__(self) -> None:
        self._failed_trial: str | None = None
        # An audit winds its state back and forth, which a whole step's large attributes would not survive.
        self._audited = self.state.without(self.slice_runner.learner.roots()) if self.runs_whole_step else self.state
        self._purity = Purity(self.batches, self._audited, self.slice_runner, data_only=self.runs_whole_step)
        self._steps = self._changes = 0
        self._may_write = self.hooks_read is not None or self.is_custom
        self._has_new_state = False

    @contextmanager
    def around_step(self, work: Work, held: range) -> Iterator[None]:
        """Wrap this process's slices of a step, `held`, which may be empty, and audit them if an audit is due."""
        self._steps += 1
        with self.around_slices(runs_model=not self.runs_whole_step):
            has_changed = self._note_changes(work) or self._has_new_state
            if has_changed or is_audited(self._steps) or work.number + 1 == self.total_batches:
                filled = [index for index, rows in enumerate(work.slices) if len(rows)]
                ours = [index for index in filled if index in held] or filled
                self.process.at("computing a slice")
                with own_randomness():
                    self._audit(work, ours[work.number % len(ours)])
            yield
        if self._failed_trial:
            self.process.note(self._failed_trial)

    @contextmanager
    def around_slices(self, runs_model: bool = True) -> Iterator[None]:
        """Attribute state changes to hooks or to the slices. Without hooks, that can wait until the next audit."""
        if self.hooks_read is not None:
            self.state.note_hooks()
        slice_runner, device = self.slice_runner, self.slice_runner.precision.device
        is_guarded = self._may_write or (device.type == "cuda" and slice_runner.buffers.constants())
        with slice_runner.mutations.guarding() if is_guarded and runs_model else nullcontext():
            yield
        if self.is_exact and ran_out_of_memory(device):
            slice_runner.executor.give_up_memory()
            self._fail(
                "the GPU's memory ran out and the error was caught, as cuDNN does before it takes another algorithm; "
                "free some memory, or set trainer.activation_checkpointing=true"
            )
        if self.hooks_read is not None:
            for path in self.state.note_steps():
                self._has_new_state = True
                if re.sub(r"\[.*\]$", "", path).rpartition(".")[2] in self.hooks_read:
                    self._fail(
                        f"a step changes {path}, which each process keeps for itself, and a hook reads it; "
                        "use a buffer, a Metric or a list that is only appended to"
                    )

    def _note_changes(self, work: Work) -> bool:
        """Returns whether what hooks have changed calls for an audit."""
        news = [path for path in self.state.take_news() if not path.endswith(".training")]
        roots = tuple(f"{root}." for root in self.slice_runner.learner.roots())
        if any(not path.startswith(roots) for path in news):
            self.batches.forget_fetched(work)
        news = [path for path in news if not (self.runs_whole_step and path.startswith(roots))]
        self._changes += bool(news)
        return bool(news) and is_audited(self._changes)

    def _audit(self, work: Work, index: int) -> None:
        self._has_new_state = False
        if self.hooks_read is None:
            self.state.note_whole_steps() if self.runs_whole_step else self.state.note_steps()
        if self._steps == 1 and not self.runs_whole_step:
            self._look_ahead(work, index)
        if self.runs_whole_step:
            self._audited.follow(self.state)
        if self.is_exact:
            with self.slice_runner.mutations.guarding():  # A write that the engine is about to track is not an error.
                fault = self._purity.fault(work, index)
            if fault:
                self._fail(fault)

    def _look_ahead(self, work: Work, index: int) -> None:
        """Dry-run the step to find the parameters that it mutates, and whether its slices add up to the whole batch."""
        slice_runner, before = self.slice_runner, self.state.snapshot()
        findings: list[str] = []
        try:
            with torch.compiler.set_stance("force_eager"):
                with dry_run(slice_runner, before), slice_runner.precision.computing():
                    batch = slice_runner.precision.prepare(work.fetch(index))
                    with slice_runner.mutations.discovering(), slice_runner.alone():
                        slice_runner.learner.measure(batch, work.index_in_epoch, len(work.slices[index]))
                is_sliced = sum(len(rows) > 0 for rows in work.slices) > 1
                if self.tries_objective and self.process.is_leader and work.number == 0 and is_sliced:
                    findings = self._described(*Objective(slice_runner, self.batches, work, before).findings())
        except Exception as error:  # A fault in the user's code is left for the step itself to raise.
            self._failed_trial = f"Whether slicing changes the objective could not be tried: {first_line(error)}"
        before.restore()
        if findings and self.is_slicing_auto:
            raise InputError(
                f"{findings[0]}\nThe loss was declared a sum over independent rows, by its weight. "
                "Set batch.slicing=networks to train on whole batches, or batch.slicing=step to accept the difference."
            )
        for text in findings:
            self.process.note(text)

    def _described(self, change: dict[str, float] | None, buffers: list[str]) -> list[str]:
        texts = [
            f"The buffer {name.removeprefix('model.')} differs from that of a loop over whole batches. Every slice "
            "starts from the step's value, and the new one is their mean, or for integers the first slice's. "
            "To add up over all rows, use a Metric or a hook, or set batch.slices=1."
            for name in buffers
        ]
        if not change:
            return texts
        self.process.emit("summary", values={"slicing_changes_objective": change})
        return [
            f"Slicing changes the objective. On {change['rows']} rows the loss is {number(change['whole_loss'])} "
            f"when they are taken whole, and {number(change['sliced_loss'])} in {change['slices']} slices; the "
            f"gradients differ by {change['gradient_difference']:.0%}.\n{change['cause']}",
            *texts,
        ]

    def _fail(self, reason: str) -> None:
        self.is_exact = False
        self.process.inexact(reason)
