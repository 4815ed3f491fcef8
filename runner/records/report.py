"""The text that a run shows at its start and at its end."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence

from runner.config.arithmetic import Arithmetic
from runner.config.job import Job
from runner.contracts import Config
from runner.shares import busy_share, even_ranges, even_sizes

NOTABLE = ("dropped_rows", "mean_staleness", "largest_staleness")


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shown_path(path: str | os.PathLike[str]) -> str:
    relative = os.path.relpath(path)
    return os.fspath(path) if relative.startswith("..") else relative


def opening(job: Job, arithmetic: Arithmetic, facts: Config, placement: str) -> str:
    """The experiment, the layout and the batch arithmetic."""
    config, recipe, base, replicas = job.config, arithmetic.recipe, arithmetic.base, arithmetic.replicas
    targets = {group: config[group]["_target_"] for group in ("model", "data", "strategy")}
    # A _target_ of the user's own may have displaced the built-in choice.
    choice = {
        group: job.choices[group] if target.startswith("runner.") else target for group, target in targets.items()
    }
    sizes = even_sizes(recipe.size, recipe.slices)
    per_replica = [sum(sizes[part.start : part.stop]) for part in even_ranges(recipe.slices, replicas)]
    roles = Counter(member.role for member in arithmetic.strategy.members(replicas))
    processes = " and ".join(counted(count, role) for role, count in roles.items())
    if not arithmetic.strategy.shares_batches:
        per_replica = [recipe.size]
    splits = ", ".join(f"{split['rows']:,} {name}" for name, split in facts["data"].items())
    rows = [
        ["Model", f"{choice['model']}, {counted(facts['parameters'], 'parameter')}, seed {config['seed']}"],
        ["Data", f"{choice['data']}: {splits} rows"],
        *(["", line] for line in facts["data_notes"]),
        [
            "Layout",
            f"{choice['strategy']}: {processes} on {facts['hardware']['device']}, {placement}",
        ],
        ["Batch", f"global {recipe.size:,} rows, {_spread(per_replica)} per replica, {_spread(sizes)} per slice"],
        [
            "Slices",
            _slices(
                recipe.slices,
                replicas if arithmetic.strategy.shares_batches else 1,
                recipe.slices // base.slices,
                config["parity"],
            ),
        ],
        [
            "Rate",
            f"{facts.get('lr', recipe.lr):g}"
            + (f", warming up over {recipe.warmup_steps} steps" if recipe.warmup_steps else ""),
        ],
        ["Steps", f"{facts['total_steps']:,}, with {facts['steps_per_epoch']:,} per epoch"],
    ]
    if (recipe.size, recipe.lr) != (base.size, base.lr):
        rows.append(["Scaling", f"{job.choices.get('scaling')}: from batch.size={base.size}, optimizer.lr={base.lr:g}"])
    if (repeats := facts["rows_per_epoch"] // facts["data"]["train"]["rows"]) > 1:
        rows.append(
            ["Sharding", f"off: {repeats} independent orders of all rows, so an epoch sees each row {repeats} times"]
        )
    trainer = config["trainer"]
    if replicas != trainer["nodes"] * trainer["devices"]:
        ignored = f"trainer.nodes={trainer['nodes']} and trainer.devices={trainer['devices']}"
        rows.append(["Note", f"strategy={choice['strategy']} ignores {ignored}"])
    return table(rows)


def assignment(arithmetic: Arithmetic) -> str:
    """Which replica computes which slices of a full batch."""
    if not arithmetic.strategy.shares_batches:
        return "Each replica computes whole batches."
    sizes = even_sizes(arithmetic.recipe.size, arithmetic.recipe.slices)
    rows = []
    for rank, held in enumerate(even_ranges(len(sizes), arithmetic.replicas)):
        slices = "no slice" if not held else f"slice {held[0]}" if len(held) == 1 else f"slices {held[0]}-{held[-1]}"
        rows.append([f"replica {rank}", slices, counted(sum(sizes[held.start : held.stop]), "row")])
    return table(rows)


def closing(summary: Config, folder: os.PathLike[str]) -> str:
    rows = metric_rows(summary["metrics"])
    if len(read := summary.get("replica_rows", {})) > 1:
        rows.append(["rows read", ", ".join(f"replica {rank}: {count:,}" for rank, count in read.items())])
    rows += [[key.replace("_", " "), number(summary[key])] for key in NOTABLE if key in summary]
    rows += [["fingerprint", summary["fingerprint"]], ["run folder", shown_path(folder)]]
    return f"Finished {counted(summary['steps'], 'step')} in {summary['seconds']:.1f} s.\n{table(rows, '  ')}"


def metric_rows(metrics: Config) -> list[list[str]]:
    return [[name, number(value)] for name, value in metrics.items() if not isinstance(value, list)]


def resume_command(folder: os.PathLike[str]) -> str:
    """Quoted for Hydra, and then for the shell."""
    path = shown_path(folder)
    if not re.fullmatch(r"[\w/.-]+", path, re.ASCII):
        path = '"' + path.replace('"', '\\"') + '"'
    return shlex.join(["python", "-m", "runner", f"resume={path}"])


def number(value: float | None) -> str:
    return "nan" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"


def _spread(sizes: Sequence[int]) -> str:
    return f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"


def _slices(slices: int, replicas: int, growth: int, parity: str) -> str:
    share = busy_share(slices, replicas)
    if slices < replicas:
        return f"{slices}, parity={parity}"
    if share == 1:
        return f"{slices}, parity={parity}"
    growth = max(1, growth)
    better = next(
        count for count in range(max(1, slices // growth), slices * replicas + 1) if count * growth % replicas == 0
    )
    return (
        f"{slices}, parity={parity}; the replicas are {share:.0%} busy. "
        f"batch.slices={better} fills them, and is another experiment"
    )
