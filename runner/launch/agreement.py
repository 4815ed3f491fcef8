"""Whether the processes of a run hold the same data and compute alike."""

from collections.abc import Sequence

from runner.launch.watchdog import Watched


def disagreement(leader: Watched, other: Watched) -> str | None:
    """Why `other` must not train with the leader."""
    assert leader.facts and other.facts
    ours, theirs = leader.facts["data"], other.facts["data"]
    for split in sorted(ours.keys() | theirs.keys(), key=lambda split: split != "train"):
        if ours.get(split) != theirs.get(split):
            return (
                f"{other} has other {split} data than {leader}: "
                f"{_split(theirs.get(split))} against {_split(ours.get(split))}.\n"
                "Give every host the same files, and seed any randomness in the data set from a constant."
            )
    return None


def unlike(processes: Sequence[Watched]) -> list[str]:
    """The differences between processes that can move bits."""
    first, *others = processes
    reasons = {}
    for other in others:
        assert first.facts and other.facts
        ours, theirs = (
            {**one["versions"], "processor": one["hardware"]["processor"]} for one in (first.facts, other.facts)
        )
        for name in ours:
            if ours[name] != theirs.get(name):
                reasons[name] = f"{other.member} has {name} {theirs.get(name)}, and {first.member} has {ours[name]}"
    return list(reasons.values())


def _split(split: dict[str, object] | None) -> str:
    return f"{split['rows']} rows with hash {split['hash']}" if split else "none"
