"""Which of a cluster's tasks starts which of a run's processes."""

from runner.config.arithmetic import Arithmetic
from runner.contracts import Member, Placement


def seats(arithmetic: Arithmetic, placement: Placement | None) -> list[list[Member]]:
    """The processes of each task. A local run has one task."""
    members = arithmetic.strategy.members(arithmetic.replicas)
    if placement is None:
        return [members]
    servers, replicas = members[: -arithmetic.replicas], members[-arithmetic.replicas :]
    seated: list[list[Member]] = [[] for _ in placement.tasks]
    for number, server in enumerate(servers):
        seated[number % len(seated)].append(server)
    for task, count in zip(seated, placement.replicas, strict=True):
        task += replicas[:count]
        del replicas[:count]
    return seated
