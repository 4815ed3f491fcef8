"""Where and how the tasks of one job find each other."""

import hashlib
from collections.abc import Sequence

from runner.launch.network import EVERYWHERE, LOOPBACK, is_loopback


def token(*identity: object) -> str:
    """Equal in all tasks of one job, and different in any other. It is a name, not a secret."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def bind_address(first: str, others: Sequence[str] = ()) -> str:
    """Loopback where the cluster is described by loopback addresses alone."""
    if not all(map(is_loopback, (first, *others))):
        return EVERYWHERE
    return LOOPBACK if first == "localhost" else first
