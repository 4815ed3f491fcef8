"""Whether the processes of a run hold the same data and compute alike."""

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


def unlike(leader: Watched, other: Watched) -> list[str]:
    """The differences between two processes that can move bits."""
    assert leader.facts and other.facts
    ours, theirs = (
        {**one["versions"], "processor": one["hardware"]["processor"]} for one in (leader.facts, other.facts)
    )
    return [
        f"{other.host} has {name} {theirs.get(name)}, and {leader.host} has {ours[name]}"
        for name in ours
        if ours[name] != theirs.get(name)
    ]


def _split(split: dict[str, object] | None) -> str:
    return f"{split['rows']} rows with hash {split['hash']}" if split else "none"
