"""The text that a run shows at its start and at its end."""

import itertools
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from runner.config.batching import Batching
from runner.config.job import Job
from runner.contracts import Config
from runner.shares import busy_share, even_ranges, even_sizes
from runner.text import counted, number, program, shown_path, table

MANY_CORES = 6
MAX_LISTED_REPLICAS = 16
# Shown at the end if the strategy has recorded them.
NOTABLE = ("dropped_rows", "mean_staleness", "largest_staleness")


def opening(job: Job, batching: Batching, facts: Config, placement: str) -> str:
    """The experiment, the layout and the batch arithmetic."""
    config, recipe, base, replicas = job.config, batching.recipe, batching.base, batching.replicas
    model, data, strategy = (_choice(job, group) for group in ("model", "data", "strategy"))
    sharding, scheduler = _choice(job, "sharding"), _choice(job, "scheduler")
    roles = Counter(member.role for member in batching.strategy.members(replicas))
    processes = " and ".join(counted(count, role) for role, count in roles.items())
    splits = ", ".join(f"{split['rows']:,} {name}" for name, split in facts["data"].items())
    warmup = f", warming up over {recipe.warmup_steps} steps" if recipe.warmup_steps else ""
    schedule = "" if scheduler == "constant" else f", adjusted by the scheduler {scheduler}"
    usual = f", with optimizer={job.choices.get('optimizer')}: the default for pretrained weights" if job.recipe else ""
    rows = [
        ["Model", f"{model}, {counted(facts['parameters'], 'parameter')}, seed {config['seed']}"],
        ["Data", f"{data}: {splits} rows"],
        *(["", line] for line in facts["data_notes"]),
        ["Layout", f"{strategy}: {processes} on {facts['hardware']['device']}, {placement}"],
        ["Batch", _batch(batching)],
        ["Slices", f"{recipe.slices}, parity={config['parity']}{_better_slices(batching)}"],
        *([["", _whole_step(recipe.slices, facts)]] if facts["config"]["batch"]["slicing"] == "networks" else []),
        ["LR", f"{facts.get('lr', recipe.lr):g}{schedule}{warmup}{usual}"],
        ["Steps", f"{facts['total_steps']:,}, with {facts['steps_per_epoch']:,} per epoch"],
    ]
    if (recipe.size, recipe.lr) != (base.size, base.lr):
        rows.append(["Scaling", f"{job.choices.get('scaling')}: from batch.size={base.size}, optimizer.lr={base.lr:g}"])
    if facts.get("monitor_guessed"):
        direction = "highest" if facts["monitor"]["higher_is_better"] else "lowest"
        rows.append(["Best", f"the {direction} {facts['monitor']['name']}; task.monitor_mode sets the direction"])
    if facts["plan"].startswith("off") and (repeats := facts["rows_per_epoch"] // facts["data"]["train"]["rows"]) > 1:
        rows.append(
            ["Sharding", f"off: {repeats} independent orders of all rows, so an epoch sees each row {repeats} times"]
        )
    elif facts["plan"] != "data":
        rows.append(["Sharding", f"{sharding}, with the plan {facts['plan']!r}"])
    trainer = config["trainer"]
    if facts["hardware"]["device"] == "cuda" and not trainer["graphs"] and config["parity"] == "exact":
        rows.append(["Note", "trainer.graphs=false. trainer.graphs=auto is usually faster, and gives the same weights"])
    if replicas != trainer["nodes"] * trainer["devices"]:
        ignored = f"trainer.nodes={trainer['nodes']} and trainer.devices={trainer['devices']}"
        rows.append(["Note", f"strategy={strategy} ignores {ignored}. strategy=ddp uses them"])
    return table(rows)


def _whole_step(slices: int, facts: Config) -> str:
    cause = f", because {facts['slicing_cause']}" if facts["slicing_cause"] else ""
    shared = "Only the calls of its networks are sliced" if slices > 1 else "Nothing is sliced"
    return f"The step runs on the whole batch{cause}. {shared}"


def idle_hardware(job: Job, batching: Batching, hardware: Config) -> str | None:
    """A hint on how to use the GPUs or cores that a local run leaves idle."""
    replicas, slices, gpus, cores = batching.replicas, batching.recipe.slices, hardware["gpus"], hardware["cores"]
    strategy = "strategy=ddp " if job.choices["strategy"] == "single" else ""
    if hardware["device"] != "cpu":
        if replicas >= gpus:
            return None
        more = f" batch.slices={gpus}" if job.config["parity"] == "exact" and slices < gpus else ""
        return f"This run uses {replicas} of {gpus} GPUs. To use all, set {strategy}trainer.devices=auto{more}."
    used = replicas * hardware["threads"]
    if cores - used < MANY_CORES or used > cores // 2:
        return None
    if (devices := min(slices, cores // hardware["threads"])) > replicas:
        remedy = f"{strategy}trainer.devices={devices}, which gives the same weights"
    else:
        remedy = f"trainer.threads={cores // replicas}, which changes the fingerprint"
    return f"This run uses {used} of {cores} cores. A large model trains faster with {remedy}."


def assignment(batching: Batching) -> str:
    """Which replica computes which slices of a full batch."""
    if not batching.strategy.shares_batches:
        return "Each replica computes whole batches."
    sizes = even_sizes(batching.recipe.size, batching.recipe.slices)
    shares = even_ranges(len(sizes), batching.replicas)

    def load(rank: int) -> tuple[int, int]:
        return len(shares[rank]), sum(sizes[shares[rank].start : shares[rank].stop])

    rows = []
    # Among many replicas, neighbours with equal loads share a line.
    for _, group in itertools.groupby(range(len(shares)), load if len(shares) > MAX_LISTED_REPLICAS else None):
        first, *others = group
        slices, size = load(first)
        if others:
            held = _held(range(shares[first].start, shares[others[-1]].stop)) + (f", {slices} each" if slices else "")
            rows.append([f"replicas {first}-{others[-1]}", held, f"{counted(size, 'row')} each"])
        else:
            rows.append([f"replica {first}", _held(shares[first]), counted(size, "row")])
    return table(rows)


def closing(summary: Config, folder: os.PathLike[str]) -> str:
    rows = metric_rows(summary["metrics"])
    if len(read := summary.get("replica_rows", {})) > MAX_LISTED_REPLICAS:
        rows.append(["rows read", f"{_spread(list(read.values()))} by each of {len(read):,} replicas"])
    elif len(read) > 1:
        rows.append(["rows read", ", ".join(f"replica {rank}: {count:,}" for rank, count in read.items())])
    rows += [[key.replace("_", " "), number(summary[key])] for key in NOTABLE if key in summary]
    rows += [["fingerprint", summary["fingerprint"]], ["run folder", shown_path(folder)]]
    return f"Finished {counted(summary['steps'], 'step')} in {summary['seconds']:.1f} s.\n{table(rows, '  ')}"


def metric_rows(metrics: Config) -> list[list[str]]:
    return [[name, number(value)] for name, value in metrics.items() if not isinstance(value, list)]


def resume_command(folder: os.PathLike[str]) -> str:
    """Quoted for Hydra, and then for the shell."""
    path = shown_path(folder)
    if not re.fullmatch(r"[\w/.:-]+", path, re.ASCII):
        path = '"' + path.replace('"', '\\"') + '"'
    return f"{program()} {shlex.quote(f'resume={path}')}"


def _choice(job: Job, group: str) -> str:
    """The name of the group's option, or the user's own _target_ if they have set one."""
    target = job.config[group]["_target_"]
    return job.choices[group] if target.startswith("runner.") else target


def _held(slices: range) -> str:
    if not slices:
        return "no slice"
    return f"slice {slices[0]}" if len(slices) == 1 else f"slices {slices[0]}-{slices[-1]}"


def _replicas_per_batch(batching: Batching) -> int:
    """How many replicas divide one batch among them."""
    return batching.replicas if batching.strategy.shares_batches else 1


def _batch(batching: Batching) -> str:
    recipe = batching.recipe
    sizes = even_sizes(recipe.size, recipe.slices)
    per_replica = [
        sum(sizes[held.start : held.stop]) for held in even_ranges(recipe.slices, _replicas_per_batch(batching))
    ]
    return f"global {recipe.size:,} rows, {_spread(per_replica)} per replica, {_spread(sizes)} per slice"


def _spread(sizes: Sequence[int]) -> str:
    return f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"


def _better_slices(batching: Batching) -> str:
    """If the slices do not divide evenly among the replicas, suggest the next batch.slices that does."""
    slices, replicas = batching.recipe.slices, _replicas_per_batch(batching)
    share = busy_share(slices, replicas)
    if slices < replicas or share == 1:
        return ""
    growth = max(1, slices // batching.base.slices)  # batch.slices is the count before scaling.
    better = next(unscaled for unscaled in itertools.count(slices // growth) if unscaled * growth % replicas == 0)
    remedy = f"batch.slices={better} would use them fully, but changes the fingerprint"
    return f"; the replicas are {share:.0%} busy. {remedy}"
