"""Building an experiment inside one process. Each stage takes finished parts, and returns one."""

from typing import Any, cast

import torch

from runner.config.batching import Batching, check
from runner.contracts import Config
from runner.engine.assembly import learners, optimizers, slicing
from runner.engine.assembly.batch_norm import batch_norm_warnings, slices_for_batch_norm
from runner.engine.assembly.experiment import Experiment
from runner.engine.assembly.length import evaluation_plans, final_length, training_batches
from runner.engine.assembly.live import Live
from runner.engine.assembly.models import compile_model, described_base, max_norm_weights
from runner.engine.assembly.recomputation import NO_BLOCKS, checkpoint_blocks
from runner.engine.assembly.sources import datamodule_of, datasets
from runner.engine.checkpoint import restore
from runner.engine.checkpoint.archives import OURS
from runner.engine.data.splits import Data
from runner.engine.data.streams import Stream
from runner.engine.device import machine
from runner.engine.device.determinism import keep_attention_strict
from runner.engine.device.digests import digest
from runner.engine.device.memory import keep_freed_memory
from runner.engine.device.randomness import generator_states, seed_all, set_generator_states
from runner.engine.evaluation.evaluator import Evaluator
from runner.engine.graphs.executor import GraphExecutor
from runner.engine.lightning import hooks
from runner.engine.lightning.datamodule import Loaded
from runner.engine.lightning.replacements import replace
from runner.engine.networks.graphs import NetworkExecutor
from runner.engine.state.tracked import TrackedState
from runner.engine.step.casts import WeightCasts
from runner.engine.step.learner import Learner
from runner.engine.step.precision import Precision
from runner.engine.step.slice_runner import SliceRunner
from runner.engine.step.tracing import Tracer
from runner.errors import InputError, suggest
from runner.plan import Plan, last_batch
from runner.runtime.process import Process

MAX_RESIDENT_BYTES = 2**29


def build_experiment(process: Process, live: Live | None = None) -> Experiment:
    assignment, config = process.assignment, dict(process.assignment.config)
    trainer, seed, mode = config["trainer"], config["seed"], assignment.mode
    device = machine.choose_device(trainer["accelerator"], process)
    machine.set_kernels(config, process)
    strategy = Batching.of(config).strategy
    is_sharded = strategy.shards_model and len(assignment.members) > 1
    precision = Precision(trainer["precision"], device, bool(live))
    # A model that is to be sharded may not fit the device, so it is built and tried on the host.
    as_built = Precision(trainer["precision"], torch.device("cpu"), bool(live)) if is_sharded else precision

    if not live:  # A script's random generators keep their current state.
        seed_all(seed, device)
    source = datasets(config, not assignment.tasks, assignment.unset, live, **mode.data_arguments)
    if "size" in assignment.unset:  # A loader may have set it.
        check(config, allow_idle=not mode.only_trains)
    data = Data(source)
    batches = training_batches(config, source, data)

    learner, monitor, built_dtype, facts = learners.build_learner(
        config, process, source, data, batches, as_built, live
    )
    if slices := slices_for_batch_norm(learner.module, config, assignment.unset, batches):
        config["batch"], facts["slices_follow_batch_norm"] = config["batch"] | {"slices": slices}, True
        check(config, allow_idle=True)
        batches = training_batches(config, source, data)
    learners.choose_optimizer(learner, config, facts)
    batching, generators = Batching.of(config), generator_states()
    start = restore.find(process, config["init_from"], learner.model, mapped=is_sharded)

    inexact = _inexact(config, data) + (compile_model(learner, device, process.inexact) if trainer["compile"] else [])
    written = [*trainer["rewritten_parameters"], *max_norm_weights(learner.module)]
    slice_runner = SliceRunner(learner, as_built, seed, lambda: process.at("computing a slice"), written)
    evaluator, scored_splits = _evaluator(config, process, source, data, slice_runner, precision)
    recomputes = bool(setting := trainer["activation_checkpointing"]) and bool(
        checkpoint_blocks(learner.module, setting, lambda: evaluator.mutations.names, process.inexact)
    )

    seed_all(seed, device)
    own = getattr(learner, "callbacks", [])
    callbacks = learners.configured_callbacks(config, own, live.callbacks if live else [], mode.evaluates)
    everyone, has_hooks = [*callbacks, *own], bool(callbacks or live) or learner.has_hooks
    learner.keeps_outputs = hooks.takes(learner.module, everyone, "on_train_batch_end", 0)
    accumulation_schedule, steps, epochs = final_length(config, source, learner, batches, everyone)
    config["scheduler"] = optimizers.with_horizon(config["scheduler"], steps)
    if live and assignment.folder and not start.checkpoint and not mode.evaluates:
        live.begin(start, accumulation_schedule, trainer["max_steps"])
    if mode.traced_steps:  # The schedule keeps the full run's horizon.
        steps, slice_runner.tracer = min(steps, mode.traced_steps), Tracer(process, learner, data)

    hooks_reach_slices = strategy.lets_slices_meet or strategy.shards_model
    row_hashes = _checked_rows(data, start)
    state = _tracked_state(source, data, learner, device, has_hooks, hooks_reach_slices)
    choice = slicing.choose(config, slice_runner, batches, source, state, everyone, refuses=not mode.evaluates)
    config["batch"] = config["batch"] | {"slicing": choice.slicing}
    runs_whole_step = evaluator.keeps_changes = choice.slicing == "networks" and strategy.lets_slices_meet
    batches.defers_collation = runs_whole_step and not data.train.is_read_in_bulk
    warnings = list(source.warnings) if isinstance(source, Loaded) else []
    if setting and not recomputes:
        warnings.append(NO_BLOCKS)
    warnings += slicing.choose_collation(config, batches, source, state)
    warnings += evaluator.memory.foresee(getattr(learner, "task", None), data, scored_splits)
    if steps and not trainer["sync_batchnorm"]:
        warnings += batch_norm_warnings(slice_runner, batches, batching.recipe, runs_whole_step)
    if trainer["graphs"] is True and device.type == "cpu":
        warnings.append("trainer.graphs=true has no effect on a CPU.")
    data.rewind()

    facts |= _facts(process, source, data, batches.plan, learner, device) | {
        "epochs": epochs if accumulation_schedule.accumulates and trainer["max_steps"] != steps else None,
        "slicing_cause": choice.cause,
        "is_sum_over_rows": choice.is_known_sum,
        "warnings": warnings,
        "inexact": inexact + strategy.inexact_because(batching.recipe),
    }
    experiment = Experiment(
        process=process,
        config=config,
        batching=batching,
        precision=precision,
        source=source,
        data=data,
        batches=batches,
        accumulation_schedule=accumulation_schedule,
        total_steps=steps,
        epochs=epochs,
        slice_runner=slice_runner,
        evaluator=evaluator,
        scored_splits=scored_splits,
        monitor=monitor,
        callbacks=callbacks,
        has_hooks=has_hooks,
        hooks_reach_slices=hooks_reach_slices,
        origin=start,
        row_hashes=row_hashes,
        state=state,
        built_dtype=built_dtype,
        is_sharded=is_sharded,
        runs_whole_step=runs_whole_step,
        is_slicing_auto=assignment.config["batch"]["slicing"] == "auto",
        probes_model=choice.probes_model,
        findings=facts,
        live=live,
    )
    if device.type != "cpu":
        _use_the_gpu(experiment, recomputes)
    elif runs_whole_step:
        keep_freed_memory()
    if runs_whole_step:  # The step continues the random stream from where building the model left it, as in a script.
        set_generator_states(generators)
    return experiment


def _evaluator(
    config: Config, process: Process, source: Any, data: Data, slice_runner: SliceRunner, precision: Precision
) -> tuple[Evaluator, list[str]]:
    """Build the evaluator, and list the splits that it will score."""
    learner, mode, plans = slice_runner.learner, process.assignment.mode, evaluation_plans(config, source, data)
    evaluator = Evaluator(learner, data, plans, precision, config["seed"], process, slice_runner.mutations)
    splits = [name for name in plans if name != "train" and plans[name].count and learner.can_score(name)]
    if not mode.evaluates:
        return evaluator, splits
    if mode.split is not None and mode.split not in data.splits:
        raise InputError(f"The data has no {mode.split} rows. {suggest(mode.split, data.splits, '--split ')}")
    splits = [mode.split] if mode.split else splits or ["train"]
    if not learner.can_score(last := splits[-1]):
        step = "test_step" if last.startswith("test") else "validation_step"
        raise InputError(f"{type(learner.module).__name__} has no {step} to evaluate the {last} rows. Give it one.")
    if not hooks.overrides(learner.module, "test_step"):  # Training rows pass through Lightning's loop for tests.
        replace(learner.module, "test_step")
    evaluator.predicted_split = last if mode.predictions else None
    return evaluator, splits


def _tracked_state(
    source: Any, data: Data, learner: Learner, device: torch.device, has_hooks: bool, hooks_reach_slices: bool
) -> TrackedState:
    for split in data.splits.values():
        _ = split.hash  # What a data set sets up at its first read is there in every process.
    sets = {f"data.{name}": split.dataset for name, split in data.splits.items()}
    roots = {name: one.source if isinstance(one, Stream) else one for name, one in sets.items()}
    roots |= {"datamodule": datamodule_of(source), **learner.roots()}
    if isinstance(source, Loaded) and has_hooks:
        roots |= source.follow_hooks(learner.module, hooks_reach_slices)
    return TrackedState(roots, learner.untracked, learner.module, device)


def _checked_rows(data: Data, start: restore.Origin) -> dict[str, str]:
    """The hashes that checkpoints keep of the training rows, beyond the one in the summary."""
    stored = (start.checkpoint[OURS].get("between_steps") or {}).get("rows", {}) if start.checkpoint else {}
    data.rewind()
    hashes = {"summary": data.train.hash, **data.train.further_hashes(stored)}
    # The supervisor gives a fuller message if the summary's hash has changed.
    if stored.get("summary") == hashes["summary"] and not stored.items() <= hashes.items():
        raise InputError("The training rows have changed since the run was saved.\nRestore them, or start a new run.")
    return hashes


def _inexact(config: Config, data: Data) -> list[str]:
    fast = ["parity=fast sums in an order that depends on the layout"] if config["parity"] == "fast" else []
    return fast + [
        f"the {name} stream keeps state from one pass to the next, which a resumed run would lack; "
        "draw from the global generators"
        for name, split in data.splits.items()
        if isinstance(split.dataset, Stream) and not split.dataset.repeats
    ]


def _facts(process: Process, source: Any, data: Data, plan: Plan, learner: Learner, device: torch.device) -> Config:
    hashes = {name: split.hash for name, split in data.splits.items()}
    if isinstance(source, Loaded) and source.sampled:  # The user's code has chosen the order of the rows.
        hashes["train"] = digest([hashes["train"], source.sampled.hash])
    return {
        "data": {name: {"rows": split.rows, "hash": hashes[name]} for name, split in data.splits.items()},
        "data_notes": data.notes,
        "class_names": data.class_names,
        "encoding": data.encoding if process.is_leader else None,
        **({"was_split_again": source.was_split_again} if isinstance(source, Loaded) else {}),
        "parameters": sum(parameter.numel() for parameter in learner.module.parameters()),
        "base_model": described_base(learner.model),
        "plan": plan.name,
        "rows_per_epoch": plan.rows_per_epoch,
        "last_batch": last_batch(plan),
        "versions": machine.versions(),
        "hardware": machine.hardware(device),
        "gpu": str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
    }


def _use_the_gpu(experiment: Experiment, recomputes: bool) -> None:
    """Choose the GPU executor, and which data is kept on the device or prefetched."""
    process, slice_runner, device = experiment.process, experiment.slice_runner, experiment.device
    trainer, is_exact = experiment.config["trainer"], experiment.config["parity"] == "exact"
    wants_graphs = trainer["graphs"] and is_exact and not slice_runner.tracer
    if experiment.is_sharded:
        process.emit("graphs", streams=0, reason="they wait for the other replicas' shards")
    elif recomputes:  # A graph could not put the generator back for a block's second run.
        process.emit("graphs", streams=0, reason="trainer.activation_checkpointing computes blocks again")
    elif wants_graphs and not experiment.runs_whole_step:
        slice_runner.executor = GraphExecutor(slice_runner, process, trainer, experiment.has_hooks)
    elif wants_graphs and trainer["compile"]:  # A compiled backward pass cannot retain its graph.
        process.emit("graphs", streams=0, reason="trainer.compile is set under batch.slicing=networks")
    elif wants_graphs:
        slice_runner.executor = NetworkExecutor(process, device, trainer, experiment.has_hooks)
    if experiment.runs_whole_step:  # No rows are fetched ahead, since the step itself may change them.
        return keep_attention_strict() if is_exact else None
    if experiment.total_steps and hasattr(experiment.learner.model, "input_encoder"):
        experiment.batches.encode = cast(Any, experiment.learner.model).input_encoder()
    # The compiler casts inside its own kernels.
    if (dtype := experiment.precision.autocast_dtype) and not (trainer["compile"] or experiment.is_sharded):
        slice_runner.casts = WeightCasts(slice_runner.parameters, dtype, device)
    if experiment.total_steps and not experiment.has_hooks:  # A hook may change the rows that are still to come.
        experiment.batches.prefetch_to = device
        if not trainer["loader_workers"]:
            experiment.data.train.keep_on(device, MAX_RESIDENT_BYTES)
