"""Comparing the data, code, base model and hardware that two processes, or two starts of one run, report.

A process reports its "facts" once it has loaded the experiment. A summary stores them under the same keys.
"""

from collections.abc import Sequence

from runner.contracts import Config
from runner.runtime import instructions
from runner.text import first_few

MAX_FILES_NAMED = 12


def disagreement(leader: str, ours: Config, other: str, theirs: Config, known: Config) -> str | None:
    """Why the process `other` cannot train with the leader, or None. `known` are the run's source files so far."""
    if difference := base_difference(ours, theirs):
        return f"{other} has a different base model from {leader}: {difference}.\nGive every host the same one."
    if difference := data_difference(ours["data"], theirs["data"]):
        return (
            f"{other} has different data from {leader}: {difference}.\n"
            "Give every host the same files, and seed any randomness in the data set from a constant."
        )
    if (batch := theirs["config"]["batch"]) != ours["config"]["batch"]:
        key = next(key for key, value in batch.items() if value != ours["config"]["batch"][key])
        return (
            f"{other} has found batch.{key}={batch[key]}, and {leader} {ours['config']['batch'][key]}.\n"
            f"Give every host the same code and data, or set batch.{key}."
        )
    if files := changed_files(present(ours["sources"]) | known, present(theirs["sources"])):
        return f"{other} has different code from {leader}, in {listed(files)}.\nGive every host the same files."
    return None


def changed_files(ours: Config, theirs: Config) -> list[str]:
    """The files whose hashes differ between two sets of sources. A module that only one side imported is ignored."""
    return sorted({ours[name]["file"] for name in ours.keys() & theirs if ours[name]["hash"] != theirs[name]["hash"]})


def differing_sources(summaries: Sequence[Config]) -> Config:
    """Each source file that differs between runs which imported it, with its hash in each run."""
    recorded = [summary.get("sources", {}) for summary in summaries]
    files = {module: one["file"] for sources in reversed(recorded) for module, one in sources.items()}
    hashes = {file: [sources.get(module, {}).get("hash") for sources in recorded] for module, file in files.items()}
    return {file: hashes[file] for file in sorted(hashes) if len(set(hashes[file]) - {None}) > 1}


def present(sources: Config) -> Config:
    """The sources whose files still exist."""
    return {module: one for module, one in sources.items() if one["hash"]}


def listed(files: list[str]) -> str:
    return first_few(files, MAX_FILES_NAMED)


def data_difference(ours: Config, theirs: Config) -> str | None:
    def described(split: Config | None) -> str:
        return f"{split['rows']} rows with hash {split['hash']}" if split else "no rows"

    for split in dict.fromkeys([*ours, *theirs]):
        if ours.get(split) != theirs.get(split):
            return f"its {split} split has {described(theirs.get(split))}, against {described(ours.get(split))}"
    return None


def differences_in_arithmetic(ours: Config, theirs: Config) -> list[tuple[str, str, str]]:
    """(name, theirs, ours) for each library or processor that differs, and so may change the bits."""
    left, right = ({**one["versions"], "processor": one["hardware"]["processor"]} for one in (ours, theirs))
    if ours["hardware"]["device"] == theirs["hardware"]["device"] == "cpu":
        del left["lockstep"]  # On CPUs, every release gives the same bits.
        levels = [one["hardware"].get("instructions") for one in (ours, theirs)]
        if all(levels) and left["processor"] == right["processor"]:
            left["the instructions"], right["the instructions"] = map(instructions.described, levels)
    return [(name, str(right.get(name)), left[name]) for name in left if left[name] != right.get(name)]


def pinned(node: Config, summary: Config) -> Config:
    """The model's settings with the revision that the run used, since a model on a hub can be updated."""
    base = summary.get("base_model")
    if base and node.get("name") == base["name"] and "revision" in node and node["revision"] is None:
        return {**node, "revision": base["revision"]}
    return node


def base_difference(ours: Config, theirs: Config) -> str | None:
    """How the pretrained models of two summaries or sets of facts differ. None unless both have one."""

    def described(base: Config) -> str:
        at = f" at revision {base['revision']}" if base["revision"] else ""
        return f"{base['name']}{at} with hash {base['hash']}"

    old, new = ours.get("base_model"), theirs.get("base_model")
    return f"{described(new)}, against {described(old)}" if old and new and old["hash"] != new["hash"] else None
