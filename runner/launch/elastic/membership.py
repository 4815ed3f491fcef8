"""The members of an elastic run. Only the supervisor decides this, so a network partition cannot leave two groups."""

from typing import Any

from runner.contracts import Member
from runner.launch.cluster.hosts import Hosts


class Membership:
    """The replicas that train together, oldest first. They reconnect whenever `number` changes."""

    def __init__(self, hosts: Hosts, min_replicas: int) -> None:
        self.members: list[Member] = []
        self.number = 0
        self.without_state: set[Member] = set()
        """Those that could not yet go on by themselves."""
        self._hosts, self._min_replicas = hosts, min_replicas
        self._addresses: dict[Member, Any] = {}

    @property
    def candidates(self) -> list[Member]:
        """The replicas that are waiting to be admitted."""
        return [member for member in self._addresses if member not in self.members]

    def add_address(self, member: Member, address: Any) -> None:
        self._addresses[member] = address
        self._publish()

    def admit(self) -> list[Member]:
        admitted = self.candidates
        self.without_state.update(admitted)
        self._change([*self.members, *admitted])
        return admitted

    def remove(self, member: Member) -> None:
        self._addresses.pop(member, None)
        if member in self.members:
            self._change([other for other in self.members if other != member])
        else:
            self._publish()

    def renew(self) -> None:
        self._change(self.members)

    def _change(self, members: list[Member]) -> None:
        self.members, self.number = members, self.number + 1
        self._publish()

    def _publish(self) -> None:
        if self._addresses.keys() >= set(self.members):
            membership = {
                "number": self.number,
                "members": self.members,
                "addresses": [self._addresses[member] for member in self.members],
                "has_candidates": bool(self.candidates),
                "is_short": len(self.members) < self._min_replicas,
            }
            for member in self.members:
                self._hosts.send(member, "membership", **membership)
