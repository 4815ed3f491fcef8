"""Running the engine's evaluation inside Lightning's evaluation loop.

Usually the loop sees a whole split as one batch, whose slices the replicas share. If hooks must see each slice, each is
a batch, and every process that runs a Trainer evaluates all of them.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from runner import tree
from runner.engine.assembly.experiment import Experiment
from runner.engine.data.splits import kind_of
from runner.engine.device.digests import digest
from runner.engine.device.randomness import generator_states, own_randomness, set_generator_states
from runner.engine.evaluation.evaluator import Scores
from runner.engine.evaluation.generation import Generator
from runner.engine.lightning.hooks import follow_evaluation, names_in
from runner.engine.step.logger_calls import carried_by
from runner.engine.trainer.recorder import Recorder


class Evaluation:
    def __init__(
        self,
        experiment: Experiment,
        recorder: Recorder,
        scores: Callable[[str], Mapping[tree.Span, Scores]],
        fetch_weights: Callable[[], None],
        gather: Callable[[Any], list[Any]],
    ) -> None:
        self._experiment, self._evaluator, self._recorder = experiment, experiment.evaluator, recorder
        self._scores, self._fetch_weights, self._gather = scores, fetch_weights, gather
        self.validated = [split for split in experiment.scored_splits if kind_of(split) == "val"]
        self.tested = [split for split in experiment.scored_splits if split not in self.validated]
        self._by_slice = follow_evaluation(experiment.module, experiment.all_callbacks, experiment.runs_whole_step)
        if experiment.live:  # Only the first replica has the script's loggers.
            self._by_slice |= bool(names_in([experiment.module], ["validation_step"]) & {"logger", "loggers", "wandb"})
        experiment.learner.evaluates_in_order = self._by_slice
        self._evaluator.draws_on = bool(experiment.live) and experiment.runs_whole_step
        self._randomness: Callable[[], Any] = nullcontext if self._evaluator.draws_on else own_randomness
        self._parts: dict[tree.Span, Scores] = {}
        self._generator = Generator(experiment.config["trainer"]["generation"], self._evaluator)

    def loaders(self, splits: list[str]) -> list[range] | None:
        return [range(self._evaluator.plans[split].count if self._by_slice else 1) for split in splits] or None

    def fetch(self, index: Any, dataloader_idx: int = 0) -> Any:
        """The batch that the hooks get, for an item of one of the `loaders`."""
        if not isinstance(index, int):  # A model summary passes the module's example input.
            return index
        splits = self.tested if self._experiment.module.trainer.testing else self.validated
        self._split, self._index = splits[dataloader_idx], index
        if not self._by_slice:
            return index
        self._recorder.batch_rows = len(self._evaluator.plans[self._split].rows(index))
        with self._randomness(), torch.no_grad():
            self._batch = self._experiment.learner.transferred(self._evaluator.fetch(self._split, index), self._split)
            self._generators = generator_states()
        return self._batch

    def step(self) -> Any:
        """Evaluate what was just fetched."""
        trainer, evaluator, split, index = self._experiment.module.trainer, self._evaluator, self._split, self._index
        count = evaluator.plans[split].count
        if trainer.sanity_checking:
            count = min(count, trainer.num_sanity_val_steps)
        if index == 0 and not trainer.sanity_checking:
            self._generate(split)
        with self._randomness():  # Otherwise hooks would continue from the seed of this replica's last slice.
            if self._by_slice:
                self._fetch_weights()
                if not evaluator.draws_on:
                    set_generator_states(self._generators)
                self._parts |= evaluator.score(split, range(index, index + 1), count, self._batch)
            else:
                shared = None if trainer.sanity_checking else self._shared_scores(split)
                self._parts |= shared or evaluator.score(split, range(count), count)
            if not self._by_slice or index + 1 == count:
                parts, self._parts = self._parts, {}
                calls = carried_by(report for span in sorted(parts) for report in parts[span].reports)
                self._recorder.add_results(trainer, split, evaluator.results(split, parts, count))
                self._recorder.add_calls(calls)
        return self._experiment.learner.output if self._by_slice else None

    def _shared_scores(self, split: str) -> Mapping[tree.Span, Scores] | None:
        """Share the evaluation among replicas. Returns None if it changes state that whole steps may read."""
        experiment = self._experiment
        if not experiment.runs_whole_step or len(experiment.process.assignment.members) == 1:
            return self._scores(split)
        before, generators = experiment.saved_state(), generator_states()
        parts = self._scores(split)
        has_drawn = self._evaluator.draws_on and digest(generators) != digest(generator_states())
        if not any(self._gather(has_drawn or any(not path.startswith(("data", "task.")) for path in before.changes()))):
            return parts
        before.restore()
        set_generator_states(generators)
        return None

    def _generate(self, split: str) -> None:
        """Generate text samples. This precedes scoring, whose exchange makes the other replicas wait for the leader."""
        process = self._experiment.process
        is_check = process.assignment.mode.evaluates or self._experiment.slice_runner.tracer
        if self._generator.serves(split) and not is_check:
            self._fetch_weights()
            if process.is_leader:
                self._generator.log(split, self._experiment.slice_runner, self._experiment.state.snapshot())
