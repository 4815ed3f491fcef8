"""Which of a cluster's tasks starts which of a run's processes."""

from dataclasses import replace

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


def with_replicas(placement: Placement, replicas: list[int]) -> Placement:
    """A later task's place, given the first task's counts. On a resume, only the first has read trainer.devices."""
    assumed, actual = max(placement.replicas), max(replicas)
    if assumed == actual:
        return placement
    return replace(
        placement,
        replicas=replicas,
        first_device=placement.first_device // assumed * actual,
        replicas_on_host=placement.replicas_on_host // assumed * actual,
    )
