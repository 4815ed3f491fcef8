"""Grouping runs into experiments, and finding the settings that distinguish them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from runner.compare.runs import ComparedRun
from runner.config.identity import ABSENT, BASE_HASH, is_layout
from runner.contracts import Config
from runner.migrations.settings import ADDED

Group = list[ComparedRun]
Item = TypeVar("Item")

LAYOUT_SHOWN = ("trainer.nodes", "trainer.devices", "trainer.loader_workers", "parity")


class Resolved(NamedTuple):
    """Settings that a run records only once it has loaded its experiment."""

    prefix: str
    """The prefix of their keys."""
    follows_from: tuple[str, ...]
    """The prefixes of the config keys that determine them."""
    recorded: Callable[[ComparedRun], bool]


RESOLVED = (
    Resolved("data.", ("data.",), lambda run: "data" in run.summary),
    Resolved("task.", ("data.",), lambda run: "task._target_" in run.written),
    Resolved("sharding", ("sharding.",), lambda run: "plan" in run.summary),
    Resolved(
        "trainer.max_steps",
        ("trainer.max_epochs", "trainer.max_steps", "batch.size", "data."),
        lambda run: "total_steps" in run.summary,
    ),
    Resolved("batch.slicing", ("model.", "data."), lambda run: run.written.get("batch.slicing") != "auto"),
    Resolved("batch.collate", ("model.", "data."), lambda run: run.written.get("batch.collate") != "auto"),
    Resolved(BASE_HASH, ("model.name",), lambda run: "base_model" in run.summary),
    Resolved("init_from", ("init_from",), lambda run: "data" in run.summary),
)


def fill_gaps(runs: Sequence[ComparedRun]) -> None:
    """Fill in settings that an older or failed run did not record, from a run whose config agrees on their inputs."""
    for part in RESOLVED:
        if not (lacking := [run for run in runs if not part.recorded(run)]):
            continue
        donors = {frozen(_under(run.written, part.follows_from)): run for run in reversed(runs) if part.recorded(run)}
        for run in lacking:
            written = _under(run.written, part.follows_from)
            if donor := donors.get(frozen(written)):
                run.settings |= _under(donor.settings, (part.prefix,))
            else:
                run.settings |= {key: value for key, value in written.items() if run.settings.get(key) is None}


def _under(settings: Config, prefixes: tuple[str, ...]) -> Config:
    return {key: value for key, value in settings.items() if key.startswith(prefixes) and not is_layout(key, {})}


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def frozen(settings: Config) -> frozenset[tuple[str, Hashable]]:
    """A hashable form of the settings. Null values are dropped, so a newly added, unset key makes no difference."""
    return frozenset((key, _hashable(value)) for key, value in settings.items() if value is not None)


def _hashable(value: Any) -> Hashable:
    return repr(value) if type(value) is list else value


def differing(settings: Sequence[Config]) -> dict[str, list[object]]:
    """Each key that distinguishes any two of the settings, with its value in each.

    Between two that differ in a group's `_target_`, the group's other keys are ignored.
    """
    columns = {key: [one.get(key) for one in settings] for key in {key: None for one in settings for key in one}}
    varying = {key: list(map(_hashable, row)) for key, row in columns.items() if row.count(row[0]) < len(row)}
    targets = {key.removesuffix("_target_"): row for key, row in varying.items() if key.endswith("._target_")}
    found = {}
    for key, row in varying.items():
        owners = [kinds for prefix, kinds in targets.items() if key.startswith(prefix) and kinds is not row]
        if len(set(zip(row, *owners, strict=True))) > len(set(zip(*owners, strict=True))):
            found[key] = [one.get(key, ADDED.get(key, ABSENT)) for one in settings]
    return found


def layout(run: ComparedRun) -> Config:
    own = {key: value for key, value in run.written.items() if key.startswith("strategy.") and "_target_" not in key}
    strategy = run.typed.choices.get("strategy") or run.written.get("strategy._target_")
    return {"strategy": strategy, **own, **{key: run.written.get(key) for key in LAYOUT_SHOWN}}
