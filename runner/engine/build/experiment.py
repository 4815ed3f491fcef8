"""An experiment, built inside one process from its resolved config."""

import copy
from functools import cached_property
from typing import Any, cast

import torch
from pytorch_lightning import LightningDataModule

from runner.config.batching import Batching, check
from runner.config.build import build
from runner.contracts import Config, Task
from runner.engine.audit.auditor import Auditor, has_custom_layers
from runner.engine.build import learners, optimizers, slicing
from runner.engine.build.compiling import compile_model
from runner.engine.build.length import Length, evaluation_plans, training_plan
from runner.engine.build.models import (
    check_batch_norm,
    convert,
    described_base,
    lazy_layers,
    materialize,
    max_norm_weights,
)
from runner.engine.build.recomputation import NO_BLOCKS, checkpoint_blocks
from runner.engine.build.sources import datamodule_of, datasets
from runner.engine.checkpoint import origin
from runner.engine.data.loader import Batches
from runner.engine.data.splits import Data
from runner.engine.data.streams import Stream
from runner.engine.device import machine
from runner.engine.device.determinism import keep_attention_strict
from runner.engine.device.digests import digest
from runner.engine.device.randomness import generator_states, own_randomness, seed_all, set_generator_states
from runner.engine.evaluation.evaluator import Evaluator
from runner.engine.graphs.executor import GraphExecutor
from runner.engine.lightning import callbacks, hooks, loaders
from runner.engine.lightning.datamodule import Loaded
from runner.engine.lightning.learner import LightningLearner
from runner.engine.lightning.replacements import replace
from runner.engine.networks.graphs import NetworkExecutor
from runner.engine.state.tracked import TrackedState
from runner.engine.step.casts import WeightCasts
from runner.engine.step.contribution import Contributor
from runner.engine.step.precision import Precision
from runner.engine.step.tracing import Tracer
from runner.errors import InputError, suggest
from runner.plan import last_batch
from runner.runtime.process import Process

MOST_RESIDENT_BYTES = 2**29


class Experiment:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.config = config = dict(process.assignment.config)
        self.batching = Batching.of(config)
        self.choices: dict[str, str] = {}
        self.warnings: list[str] = []
        self._more_facts: Config = {}
        trainer = config["trainer"]
        self.device = machine.choose_device(trainer["accelerator"], process)
        machine.set_kernels(config, process)
        self.precision = Precision(trainer["precision"], self.device)
        self.is_sharded = self.batching.strategy.shards_model and len(process.assignment.members) > 1
        self._as_built = Precision(trainer["precision"], torch.device("cpu")) if self.is_sharded else self.precision
        """For trials before training, when a model that is to be sharded may not fit the device."""

        self._load_data()
        self._build_learner()
        generators = generator_states()
        self.origin = origin.find(process, config["init_from"], self.learner.model, mapped=self.is_sharded)
        self._build_passes()
        self._add_callbacks()
        self._track_the_state()
        self._choose_slicing()
        self._audit()
        self._use_the_device()
        if self.is_whole:  # The step draws on from where building the model left off, as in a script.
            set_generator_states(generators)

    @property
    def has_hooks(self) -> bool:
        """Whether code other than ours runs between steps, and so may change the model or stop the run."""
        return bool(self.callbacks) or self.learner.has_hooks

    @property
    def datamodule(self) -> LightningDataModule | None:
        return datamodule_of(self.source)

    @property
    def hooks_reach_slices(self) -> bool:
        """Whether the processes that compute slices are those that run the hooks."""
        return self.batching.strategy.lets_slices_meet or self.batching.strategy.shards_model

    def draw_loader_seeds(self, *kinds: str) -> None:
        """Each pass over a DataLoader draws a seed. So do we, so that a whole step draws what it does in Lightning."""
        for kind in kinds:
            given = getattr(self.source, "given", None)
            found = [None] * (kind in self.data.splits) if given is None else loaders.flattened(given.get(kind), kind)
            if kind == "train" or kind in self.scored_splits:
                for _ in (one for one in found if getattr(one, "generator", None) is None):
                    torch.empty((), dtype=torch.int64).random_()

    def compute_with(self, contributor: Contributor) -> None:
        """For a strategy that has given the model new parameters, ahead of the first step."""
        self.contributor, self.evaluator.rewrites = contributor, contributor.rewrites
        self.state.begin()
        self._audit()

    def facts(self) -> Config:
        """What the supervisor shows, records and compares between processes."""
        hashes = {name: split.hash for name, split in self.data.splits.items()}
        if self._order:
            hashes["train"] = digest([hashes["train"], self._order])
        is_uneven = self.calendar.accumulates and self.config["trainer"]["max_steps"] != self.total_steps
        return {
            "config": self.config,
            "choices": self.choices,
            **self.origin.facts,
            **self._more_facts,
            "data": {name: {"rows": split.rows, "hash": hashes[name]} for name, split in self.data.splits.items()},
            "data_notes": self.data.notes,
            "class_names": self.data.class_names,
            "encoding": self.data.encoding if self.process.is_leader else None,
            "parameters": sum(parameter.numel() for parameter in self.module.parameters()),
            "base_model": described_base(self.learner.model),
            "plan": self.plan.name,
            "monitor": self.monitor._asdict(),
            "total_steps": self.total_steps,
            "steps_per_epoch": self.calendar.steps_in(1),
            "epochs": self.epochs if is_uneven else None,
            "rows_per_epoch": self.plan.rows_per_epoch,
            "last_batch": last_batch(self.plan),
            "versions": machine.versions(),
            "hardware": machine.hardware(self.device),
            "gpu": str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None,
            "warnings": self.warnings,
            "inexact": self._inexact(),
        }

    def _load_data(self) -> None:
        config, assignment = self.config, self.process.assignment
        self._seed()
        self.source = datasets(config, not assignment.tasks, assignment.unset, **assignment.mode.data_arguments)
        if "size" in assignment.unset:  # A loader may have set it.
            self.batching = check(config, allow_idle=not assignment.mode.only_trains)
        if isinstance(self.source, Loaded):
            self.warnings += self.source.warnings
            self._more_facts["was_split_again"] = self.source.was_split_again
        self.data = Data(self.source)
        self._plan_batches()

    def _plan_batches(self) -> None:
        self.recipe = self.batching.recipe
        self.plan, self._order = training_plan(self.config, self.source, self.data, self.recipe)
        self.batches = Batches(self.data.train, self.plan, self.config["seed"])

    def _build_learner(self) -> None:
        config, trainer = self.config, self.config["trainer"]
        inputs = learners.Inputs(config, self.source, self.data, lambda: self._task)
        arguments = learners.model_arguments(inputs)
        self._more_facts["model_arguments"] = {name: arguments.get(name) for name in ("input_shape", "num_outputs")}
        self._seed()
        model = learners.configured_model(inputs, arguments)
        length = Length.of(trainer, self.plan, {0: trainer["accumulate_grad_batches"]})
        self.learner, self.monitor = learners.learner_for(model, inputs, length, self.process)
        self.module = self.learner.module
        self.built_dtype = next((weight.dtype for weight in self.module.parameters()), torch.float32)
        convert(self.module, self._as_built, trainer["channels_last"])
        if lazy_layers(self.module):
            work = self.batches.work(0)
            with own_randomness():
                batch = self._as_built.prepare(self.batches.whole(work))
            self.draw_loader_seeds("train")
            materialize(self.learner, batch, work.rows, self._as_built)
        self._choose_slices()
        if isinstance(self.learner, LightningLearner):
            self._more_facts["monitor_guessed"] = bool(self.monitor.name) and not config["task"].get("monitor_mode")
            takes_task = "configured_task" in arguments
            self._more_facts |= learners.choose_optimizer(self.learner, config, self.batching, takes_task)

    def _build_passes(self) -> None:
        """What computes the slices of training and of evaluation."""
        trainer, seed, process, learner = self.config["trainer"], self.config["seed"], self.process, self.learner
        self._inexact_kernels = compile_model(learner, self.data, self.device) if trainer["compile"] else []
        written = [*trainer["rewritten_parameters"], *max_norm_weights(self.module)]
        self.contributor = Contributor(learner, self.precision, seed, lambda: process.at("computing a slice"), written)
        self._recomputes = bool(setting := trainer["activation_checkpointing"]) and bool(
            checkpoint_blocks(self.module, setting, lambda: self.contributor.rewrites.names, process.inexact)
        )
        if setting and not self._recomputes:
            self.warnings.append(NO_BLOCKS)
        plans = evaluation_plans(self.config, self.source, self.data)
        self.scored_splits = [
            name for name in plans if name != "train" and plans[name].count and learner.can_score(name)
        ]
        self.evaluator = Evaluator(learner, self.data, plans, self.precision, seed, process, self.contributor.rewrites)
        if (mode := process.assignment.mode).evaluates:
            self._narrow_evaluation(mode.split, bool(mode.predictions))
        self.warnings += self.evaluator.memory.foresee(getattr(learner, "task", None), self.data, self.scored_splits)

    def _add_callbacks(self) -> None:
        """They may change the run's length, which is final afterwards."""
        trainer, own = self.config["trainer"], getattr(self.learner, "callbacks", [])
        self._seed()
        self.callbacks = learners.configured_callbacks(self.config, own)
        self.all_callbacks = everyone = [*self.callbacks, *own]
        accumulation = callbacks.accumulation(everyone, trainer["accumulate_grad_batches"])
        length = Length.of(trainer, self.plan, accumulation, callbacks.adds_an_epoch(everyone, self.module))
        self.calendar, self.total_steps, self.epochs = length
        if isinstance(self.learner, LightningLearner):  # Its estimate of the steps stays, as Lightning's does.
            self.learner.proxy.calendar = self.calendar
        if isinstance(self.source, Loaded):
            self.source.proxy.set_length(self.total_steps, self.calendar)
        if not self.module.automatic_optimization and (self.calendar.accumulates or trainer["gradient_clip_val"]):
            raise InputError(
                "Under manual optimization, training_step itself accumulates and clips gradients.\n"
                "Leave out trainer.accumulate_grad_batches and trainer.gradient_clip_val."
            )
        if self.calendar.accumulates and not self.batching.strategy.shares_batches:
            raise InputError("Asynchronous updates cannot accumulate batches. Raise batch.size instead.")
        self.learner.keeps_outputs = hooks.takes(self.module, everyone, "on_train_batch_end", 0)
        self.config["scheduler"] = optimizers.with_horizon(self.config["scheduler"], self.total_steps)
        if traced_steps := self.process.assignment.mode.traced_steps:
            self.total_steps = min(self.total_steps, traced_steps)  # The schedule keeps the full run's horizon.
            self.contributor.tracer = Tracer(self.process, self.learner, self.data)
        self.total_batches = self.calendar.batches_in(self.total_steps)

    def _track_the_state(self) -> None:
        self.data.rewind()
        self._is_custom = has_custom_layers(self.module)
        for split in self.data.splits.values():
            _ = split.hash  # What a data set sets up at its first read is there in every process.
        sets = {f"data.{name}": split.dataset for name, split in self.data.splits.items()}
        roots = {name: one.source if isinstance(one, Stream) else one for name, one in sets.items()}
        roots |= {"datamodule": self.datamodule, **self.learner.roots()}
        if isinstance(self.source, Loaded) and self.has_hooks:
            roots |= self.source.follow_hooks(self.module, self.hooks_reach_slices)
        self.state = TrackedState(roots, self.learner.untracked, self.module, self.device)
        if isinstance(self.source, Loaded):
            self.batches.reading = self.source.reading

    def _choose_slices(self) -> None:
        batch = self.config["batch"]
        is_unset = "slices" in self.process.assignment.unset and batch["slices"] and self.plan.name != "file"
        if is_unset and (slices := slicing.slices_for_batch_norm(self.module, self.config)):
            self.config["batch"] = batch | {"slices": slices}
            self.batching = check(self.config, allow_idle=True)
            self._plan_batches()
            self._more_facts["slices_follow_batch_norm"] = True

    def _choose_slicing(self) -> None:
        setting, cause = self.config["batch"]["slicing"], None
        requirement = slicing.requires_whole_step(self.module, self.config, self.all_callbacks)
        if is_auto := setting == "auto":
            trial = copy.copy(self.contributor)
            trial.precision = self._as_built
            cause = requirement or slicing.doubt(trial, self.batches, self.source, self.state)
            self.config["batch"] = self.config["batch"] | {"slicing": (setting := "networks" if cause else "step")}
        self.probes_model = is_auto and setting == "step" and slicing.has_own_model(self.learner)
        if not self.process.assignment.mode.evaluates:
            slicing.refuse_unserved(setting, requirement, cause, self.batching.strategy)
        self.is_whole = setting == "networks" and self.batching.strategy.lets_slices_meet
        self.batches.collates_whole = self.is_whole and not self.data.train.is_read_in_bulk
        self._more_facts["slicing_cause"] = requirement or cause
        if self.total_steps and not self.config["trainer"]["sync_batchnorm"]:
            with own_randomness():
                self.warnings += check_batch_norm(
                    self.learner, self.data, self.plan, self.recipe, self._as_built, self.is_whole
                )
        self.data.rewind()

    def _audit(self) -> None:
        read = hooks.names_in_hooks(self.module, self.all_callbacks) if self.has_hooks else None
        auditor = Auditor(
            self.process,
            self.contributor,
            self.batches,
            self.state,
            read,
            self.total_batches,
            not self._inexact(),
            self._is_custom,
            self.is_whole,
        )
        self.contributor.auditing, self.evaluator.watching = auditor.around_step, auditor.around_slices

    def _use_the_device(self) -> None:
        trainer, process = self.config["trainer"], self.process
        if self.device.type == "cpu":
            if self.is_whole:
                machine.keep_freed_memory()
            if trainer["graphs"] is True:
                self.warnings.append(f"trainer.graphs=true has no effect on a {self.device.type.upper()}.")
            return
        wants_graphs = trainer["graphs"] and self.config["parity"] == "exact" and not self.contributor.tracer
        if self.is_sharded:
            process.emit("graphs", streams=0, reason="they wait for the other replicas' shards")
        elif self._recomputes:  # A graph could not put the generator back for a block's second run.
            process.emit("graphs", streams=0, reason="trainer.activation_checkpointing computes blocks again")
        elif wants_graphs and not self.is_whole:
            self.contributor.executor = GraphExecutor(self.contributor, process, trainer, self.has_hooks)
        elif wants_graphs and trainer["compile"]:  # A compiled backward pass cannot retain its graph.
            process.emit("graphs", streams=0, reason="trainer.compile is set under batch.slicing=networks")
        elif wants_graphs:
            self.contributor.executor = NetworkExecutor(process, self.device, trainer, self.has_hooks)
        if self.is_whole:  # No rows are fetched ahead, since the step itself may change them.
            return keep_attention_strict() if self.config["parity"] == "exact" else None
        if self.total_steps and hasattr(self.learner.model, "input_encoder"):
            self.batches.encode = cast(Any, self.learner.model).input_encoder()
        # The compiler casts inside its own kernels.
        if (dtype := self.precision.autocast_dtype) and not (trainer["compile"] or self.is_sharded):
            self.contributor.casts = WeightCasts(self.contributor.parameters, dtype, self.device)
        if self.total_steps and not self.has_hooks:  # A hook may change the rows that are still to come.
            self.batches.prefetch_to = self.device
            if not trainer["loader_workers"]:
                self.data.train.keep_on(self.device, MOST_RESIDENT_BYTES)

    def _inexact(self) -> list[str]:
        fast = ["parity=fast sums in an order that depends on the layout"] if self.config["parity"] == "fast" else []
        streams = [
            f"the {name} stream keeps state from one pass to the next, which a resumed run would lack; "
            "draw from the global generators"
            for name, split in self.data.splits.items()
            if isinstance(split.dataset, Stream) and not split.dataset.repeats
        ]
        return fast + streams + self._inexact_kernels + self.batching.strategy.inexact_because(self.recipe)

    def _narrow_evaluation(self, split: str | None, predict: bool) -> None:
        if split is not None and split not in self.data.splits:
            raise InputError(f"The data has no {split} rows. {suggest(split, self.data.splits, '--split ')}")
        self.scored_splits = [split] if split else self.scored_splits or ["train"]
        if not self.learner.can_score(last := self.scored_splits[-1]):
            step = "test_step" if last.startswith("test") else "validation_step"
            raise InputError(f"{type(self.module).__name__} has no {step} to evaluate the {last} rows. Give it one.")
        if not hooks.overrides(self.module, "test_step"):  # Training rows pass through Lightning's loop for tests.
            replace(self.module, "test_step")
        self.evaluator.predicted_split = self.scored_splits[-1] if predict else None

    def _seed(self) -> None:
        """With the seed itself, so that a model starts as it does after `torch.manual_seed(seed)`."""
        seed_all(self.config["seed"], self.device)

    @cached_property
    def _task(self) -> Task:
        if tasks := self.process.assignment.tasks:
            node: Any = tasks[self.data.task]
            if isinstance(node, str):
                raise InputError(f"The data's task is {self.data.task}, unless you set task. {node}")
            self.config["task"], self.choices["task"] = node, self.data.task
        self._seed()
        return build("task", self.config["task"], data=self.data)
