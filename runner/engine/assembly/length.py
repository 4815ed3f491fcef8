"""Which batches a run trains and evaluates on, and how many steps they make."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from runner.config.batching import Batching
from runner.config.build import build
from runner.contracts import Config
from runner.engine.data.accumulation import AccumulationSchedule
from runner.engine.data.loader import Batches
from runner.engine.data.plans import FirstBatches, Streamed, UnevenEvaluation
from runner.engine.data.splits import Data, kind_of
from runner.engine.data.streams import Stream
from runner.engine.lightning import callbacks
from runner.engine.lightning.datamodule import Loaded
from runner.engine.lightning.learner import LightningLearner
from runner.engine.step.learner import Learner
from runner.errors import InputError
from runner.plan import EvaluationPlan, OneBatch, Plan, RowPlan


class Length(NamedTuple):
    schedule: AccumulationSchedule
    steps: int
    epochs: int
    """Those that the config asks for."""

    @classmethod
    def of(cls, trainer: Config, plan: Plan, accumulation: dict[int, int], adds_an_epoch: bool = False) -> "Length":
        batches, steps, epochs = plan.steps_per_epoch, trainer["max_steps"], trainer["max_epochs"]
        if epochs is None:
            schedule = AccumulationSchedule(batches, accumulation)
            return cls(schedule, steps, -(-schedule.batches_in(steps) // batches))
        if adds_an_epoch:
            accumulation = {first: size for first, size in accumulation.items() if first < epochs}
            accumulation[epochs] = batches + 1
        schedule = AccumulationSchedule(batches, accumulation)
        whole = schedule.steps_in(epochs + adds_an_epoch)
        return cls(schedule, whole if steps is None else min(steps, whole), epochs)


def final_length(config: Config, source: Any, learner: Learner, batches: Batches, everyone: Sequence[Any]) -> Length:
    """The run's length, given all callbacks, since one may accumulate gradients or add an epoch."""
    trainer, module = config["trainer"], learner.module
    accumulation = callbacks.accumulation(everyone, trainer["accumulate_grad_batches"])
    length = Length.of(trainer, batches.plan, accumulation, callbacks.adds_an_epoch(everyone, module))
    if not module.automatic_optimization and (length.schedule.accumulates or trainer["gradient_clip_val"]):
        raise InputError(
            "Under manual optimization, training_step itself accumulates and clips gradients.\n"
            "Leave out trainer.accumulate_grad_batches and trainer.gradient_clip_val."
        )
    if length.schedule.accumulates and not Batching.of(config).strategy.shares_batches:
        raise InputError("Asynchronous updates cannot accumulate batches. Raise batch.size instead.")
    if isinstance(learner, LightningLearner):  # Its estimate of the steps stays, as Lightning's does.
        learner.proxy.accumulation_schedule = length.schedule
    if isinstance(source, Loaded):
        source.proxy.set_length(length.steps, length.schedule)
        batches.reading = source.reading
    return length


def training_batches(config: Config, source: Any, data: Data) -> Batches:
    recipe = Batching.of(config).recipe
    dataset, seed, loaded = data.train.dataset, config["seed"], source if isinstance(source, Loaded) else None
    sampled = loaded.own_plan(recipe, seed) if loaded else None
    sharding = build("sharding", config["sharding"])
    plan: Plan
    if (sampled or isinstance(dataset, Stream)) and getattr(sharding, "orders", 1) > 1:
        raise InputError("sharding=off plans several orders, and this data has its own. Set sharding=auto.")
    if sampled:
        plan = sampled
    elif isinstance(dataset, Stream):
        if loaded and loaded.loaders["train"].batch_size is None:
            recipe = replace(recipe, size=1, slices=1)
        plan = Streamed(RowPlan(len(dataset), recipe, seed, shuffle=False))
    else:
        plan = sharding.plan(dataset, recipe, seed, config["batch"]["shuffle"])
    if loaded and loaded.drops_last and not sampled:
        if plan.rows_per_epoch < recipe.size:
            raise InputError(
                f"train_dataloader has drop_last=True, and {plan.rows_per_epoch} rows fill no batch of {recipe.size}.\n"
                "Lower batch.size."
            )
        plan = FirstBatches(plan, plan.rows_per_epoch // recipe.size, recipe.size, "whole batches only")
    if (count := _limited(config, "train", plan.steps_per_epoch)) < plan.steps_per_epoch:
        plan = FirstBatches(plan, count, recipe.size, f"the first {count} batches")
    plan = OneBatch(plan) if config["debug"]["overfit"] else plan
    if hasattr(rule := build("scaling", config["scaling"]), "for_length"):
        # Fixed in the config, so that a longer run later keeps the learning rates of this one.
        steps = Length.of(config["trainer"], plan, {0: config["trainer"]["accumulate_grad_batches"]}).steps
        config["scaling"] = config["scaling"] | rule.for_length(steps)
    return Batches(data.train, plan, seed)


def evaluation_plans(config: Config, source: Any, data: Data) -> dict[str, EvaluationPlan]:
    """Plan each split's evaluation. A limit counts the loader's batches, or without one those of batch.size."""
    plans: dict[str, EvaluationPlan] = {}
    eval_rows, most_slices = config["batch"]["eval_rows"], config["debug"]["eval_slices"]
    keeps_batches = eval_rows == "loader"
    for name, split in data.splits.items():
        loader = source.loaders[name] if isinstance(source, Loaded) else None
        if keeps_batches and (sizes := source.batch_sizes.get(name)):
            plans[name] = UnevenEvaluation(sizes[: _limited(config, name, len(sizes))], most_slices)
            continue
        is_batched = loader is not None and loader.batch_sampler is None
        rows, size = split.rows, 1 if is_batched else getattr(loader, "batch_size", None) or config["batch"]["size"]
        if name != "train":
            rows -= rows % size if keeps_batches and source.loaders[name].drop_last else 0
            rows = rows and min(rows, size * _limited(config, name, -(-rows // size)))
        plans[name] = EvaluationPlan(rows, size if is_batched or keeps_batches else eval_rows, most_slices)
    return plans


def _limited(config: Config, split: str, batches: int) -> int:
    key = f"limit_{kind_of(split)}_batches"
    if (limit := config["trainer"][key]) is None:
        return batches
    count = min(limit, batches) if isinstance(limit, int) else int(batches * limit)
    if limit and not count:
        raise InputError(f"trainer.{key}={limit} of {batches} batches leaves no batch. Set 1, or a larger share.")
    return count
