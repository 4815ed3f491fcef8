"""The batch arithmetic of a config: replicas, slices and the learning rate after scaling."""

import math
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from runner.config.build import build
from runner.config.limits import MAX_REPLICAS, MAX_SLICES
from runner.config.secrets import concealed, revealed
from runner.contracts import Config, Recipe, Strategy
from runner.errors import InputError
from runner.text import counted

DEFAULT_SLICES = 8
MAX_EVALUATION_ROWS = 256


@dataclass(frozen=True)
class Batching:
    """A config's strategy and number of replicas, with its batch and learning rate before and after scaling."""

    strategy: Strategy
    replicas: int
    base: Recipe
    """Before scaling."""
    recipe: Recipe
    """After scaling."""

    @classmethod
    def of(cls, config: Config) -> "Batching":
        """Build it from a config that has been through `with_defaults`."""
        batch, trainer = config["batch"], config["trainer"]
        strategy = build("strategy", config["strategy"])
        if not isinstance(strategy, Strategy):
            raise InputError(f"strategy._target_={config['strategy']['_target_']} is not a runner.contracts.Strategy.")
        replicas = strategy.replicas(trainer["nodes"] * trainer["devices"])
        lr = config["optimizer"].get("lr")
        if not isinstance(lr, int | float):
            raise InputError(
                f"optimizer.lr={lr} is not a number. Scaling and schedules need one: set +optimizer.lr=0.01."
            )
        base = Recipe(batch["size"], batch["slices"] or 1, lr=lr, warmup_from=lr)
        recipe = build("scaling", config["scaling"]).apply(base)
        if batch["slices"] is None:
            recipe = replace(recipe, slices=min(replicas, recipe.size))
        return cls(strategy, replicas, base, recipe)


def with_defaults(config: Config) -> Config:
    """Resolve the defaults that follow from other settings. None of them depends on the layout."""
    batch, trainer = dict(config["batch"]), dict(config["trainer"])
    batch["slices"] = batch["slices"] or _streams(config)
    slices = batch["slices"] or min(DEFAULT_SLICES, batch["size"])
    if batch["eval_rows"] is None:
        # Evaluation keeps no activations, so several training slices fit in the memory of one.
        several = 1 if getattr(_data_schema(config), "has_large_outputs", False) else DEFAULT_SLICES
        batch["eval_rows"] = min(MAX_EVALUATION_ROWS, several * math.ceil(batch["size"] / slices))
    if config["parity"] == "exact":
        batch["slices"] = slices
        trainer["threads"] = trainer["threads"] or 1
    return {**config, "batch": batch, "trainer": trainer}


def _data_schema(config: Config) -> Any:
    return import_module("runner.conf.schemas").SCHEMAS.get(config["data"].get("_target_"))


def _streams(config: Config) -> int | None:
    """The number of slices, if whole files are assigned to them. It decides a step's rows, even under parity=fast."""
    schema = _data_schema(config)
    if not hasattr(schema, "files_to_deal"):
        return None
    try:
        files = schema.files_to_deal(config | {"data": revealed(config["data"], "data")})
    except InputError as error:
        raise InputError(concealed(str(error))) from error
    if files is None:
        return None
    growth = build("scaling", config["scaling"]).apply(Recipe(1, 1, lr=1, warmup_from=1)).slices
    return int(min(DEFAULT_SLICES, config["batch"]["size"], max(1, files // growth)))


def check(config: Config, allow_idle: bool = False) -> Batching:
    """Refuse a batch that does not fit the layout, and suggest settings that do."""
    batching = Batching.of(config)
    base, recipe, replicas = batching.base, batching.recipe, batching.replicas
    trainer = config["trainer"]
    layout = f"trainer.nodes={trainer['nodes']} × trainer.devices={trainer['devices']}"
    growth = max(1, recipe.slices // base.slices)
    scaled = f" ({recipe.slices} after scaling)" if growth > 1 else ""
    if replicas > MAX_REPLICAS:
        raise InputError(f"{layout} is more than the {MAX_REPLICAS:,} replicas that a run can have. Lower them.")
    if recipe.slices > MAX_SLICES:
        raise InputError(
            f"batch.slices={base.slices}{scaled} is more than the {MAX_SLICES:,} slices that a batch can have.\n"
            f"Lower batch.slices{' or scaling.factor' if scaled else ''}."
        )
    if base.slices > base.size:
        raise InputError(
            f"batch.slices={base.slices} is more than batch.size={base.size}, and a slice needs a row.\n"
            f"Set batch.slices={base.size} or fewer, or batch.size={base.slices} or more."
        )
    if (least := batching.strategy.min_replicas or 1) > replicas and not allow_idle:
        raise InputError(
            f"strategy.min_replicas={least} is more than the run's {counted(replicas, 'replica')} ({layout}).\n"
            f"Set strategy.min_replicas={replicas} or fewer, or start more replicas."
        )
    batching.strategy.check(recipe, config["parity"])
    needs_slices = config["parity"] == "exact" and batching.strategy.shares_batches
    if recipe.slices < replicas and needs_slices and not allow_idle:
        needed = math.ceil(replicas / growth)
        remedy = f"batch.slices={needed}" if needed <= base.size else f"batch.size={needed} batch.slices={needed}"
        raise InputError(
            f"batch.slices={base.slices}{scaled} cannot occupy {replicas} replicas ({layout}).\n"
            f"Set {remedy} here and in the runs you compare with, or use parity=fast."
        )
    return batching
