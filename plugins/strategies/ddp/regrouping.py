"""A group that survives the loss of members. It follows the supervisor's membership, and uses only the mesh.

Unlike Gloo's, the mesh's sockets can be shut while a collective waits on a frozen peer.
"""

import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from runner.comm import Channel, Message
from runner.contracts import Member
from runner.engine import Process

from ..link import dial, listen
from .group import Group
from .mesh import Mesh

T = TypeVar("T")


class Links:
    """The newest membership, and the links that are made under each. A new membership shuts all older links."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self.membership: Message = {"number": -1}
        self._made: dict[int, dict[Member, Channel]] = defaultdict(dict)
        self._faults: dict[int, Exception] = {}
        self._change = threading.Condition()
        process.handlers["membership"] = self._on_membership
        address = listen(process, lambda link, peer: self._add(link.receive()["number"], peer, link))
        process.emit("listening", address=address)

    def wait(self, phase: str, condition: Callable[[], Any]) -> Message:
        """Wait until `condition` holds, and return the membership at that moment."""
        with self._process.waiting(phase), self._change:
            self._change.wait_for(condition)
            return self.membership

    def connect(self, membership: Message) -> dict[int, Channel]:
        """Connect to the members, and return the links by rank. Raises an OSError if the membership changes first."""
        number, members = membership["number"], [Member(*member) for member in membership["members"]]
        with self._change:
            for older in [one for one in self._made if one < number]:
                for link in self._made.pop(older).values():
                    link.close()
            made = self._made[number]
        for peer, address in zip(members[: members.index(self._process.member)], membership["addresses"], strict=False):
            # A peer that is cut off would hold this thread for the whole timeout.
            threading.Thread(target=self._dial, args=(number, peer, address), daemon=True).start()
        self.wait(
            "connecting to the other replicas",
            lambda: len(made) + 1 == len(members) or self.membership["number"] > number or number in self._faults,
        )
        if len(made) + 1 < len(members):
            raise self._faults.get(number, ConnectionAbortedError("the replicas have changed"))
        return {members.index(peer): link for peer, link in made.items()}

    def _dial(self, number: int, peer: Member, address: Any) -> None:
        try:
            link = dial(self._process, peer, address)
        except Exception as error:
            with self._change:
                self._faults[number] = error
                self._change.notify_all()
        else:
            link.emit("membership", number=number)
            self._add(number, peer, link)

    def _add(self, number: int, peer: Member, link: Channel) -> None:
        with self._change:
            if number < self.membership["number"]:
                return link.close()
            self._made[number][peer] = link
            self._change.notify_all()

    def _on_membership(self, membership: Message) -> None:
        with self._change:
            self.membership = membership
            for link in (
                link for older, made in self._made.items() if older < membership["number"] for link in made.values()
            ):
                with suppress(OSError):  # Closing would free the descriptor under the thread that waits on it.
                    link.connection.shutdown(socket.SHUT_RDWR)
            self._change.notify_all()


class RegroupingGroup(Group):
    """Its collectives must be called inside `atomically`."""

    def __init__(self, process: Process) -> None:
        self.process, self.device, self.tensors, self.world = process, torch.device("cpu"), None, None
        self.is_newcomer = process.member not in process.assignment.members
        self.rank, self.size = 0, 1
        self.on_change: Callable[[], None] = lambda: None
        self._links = Links(process)
        self._by_rank: dict[int, Channel] = {}
        self._number = -1
        self._done: int | None = None if self.is_newcomer else 0
        """How many parts `atomically` has completed in this run. A newcomer learns it from the others."""
        self._is_inside = False
        self._regroup("waiting to be let in")

    @property
    def membership(self) -> Message:
        return self._links.membership

    def atomically(self, part: Callable[[], T]) -> T:
        """Call `part` on all replicas, and again after each loss, until it returns on all. It must be repeatable.

        A barrier follows it. Passing that proves that all have their result, so a survivor that a loss has caught in
        the barrier keeps its own result if any other replica has passed.
        """
        if self._is_inside:
            return part()
        self._is_inside = True
        try:
            return self._repeat(part)
        finally:
            self._is_inside = False

    def _repeat(self, part: Callable[[], T]) -> T:
        assert self._done is not None
        if self._is_outdated():
            self._regroup("regrouping")
        while True:
            try:
                result = part()
                self.gather(None)
                break
            except OSError as error:
                if not (self.process.lost_peer or self._is_outdated()):
                    raise
                self._report(error)
            if self._regroup("regrouping") > self._done:
                break
        self._done += 1
        return result

    def admit_candidates(self) -> None:
        """Admit waiting replicas. The leader calls this inside `atomically`, whose part is then repeated with them."""
        if self.membership["is_short"]:
            self.process.emit("paused")
        membership = self._links.wait(
            "waiting for more replicas",
            lambda: self._is_outdated() or self.membership["has_candidates"] or not self.membership["is_short"],
        )
        if membership["has_candidates"]:
            self.process.emit("admit", number=self._number, step=self.process.step)
            self._links.wait("letting replicas in", self._is_outdated)
        if self._is_outdated():
            raise ConnectionAbortedError("the replicas have changed")

    def mesh_for(self, size: int) -> Mesh | None:
        return self.mesh

    def gather(self, value: Any, topic: str = "") -> list[Any]:
        return self.mesh.gather(value) if self.mesh and self.size > 1 else [value]

    def broadcast(self, value: Any, source: int, targets: Iterable[int] | None = None) -> Any:
        """With `targets`, only they and the source call this."""
        with self.process.waiting(f"waiting for {self.process.assignment.members[source]}"):
            if self.rank != source:
                return self._by_rank[source].receive_tensors()["value"]
            for rank in self._by_rank if targets is None else targets:
                self._by_rank[rank].send_tensors({"value": value})
        return value

    def _is_outdated(self) -> bool:
        return bool(self.membership["number"] > self._number)

    def _report(self, error: OSError) -> None:
        """Report a failed link. Usually a peer has died, which the supervisor is about to learn for itself."""
        self.process.emit("link_failed", number=self._number, text=str(error))

    def _regroup(self, phase: str) -> int:
        """Connect under the next stable membership. Returns the most parts that any replica has completed."""
        while True:
            self.process.lost_peer = False
            membership = self._links.wait(phase, self._is_outdated)
            self._number, members = membership["number"], [Member(*member) for member in membership["members"]]
            self.rank, self.size = members.index(self.process.member), len(members)
            try:
                self._by_rank = self._links.connect(membership)
                self.mesh = Mesh(self.process, self.rank, self._by_rank)
                counts = self.gather(self._done)
            except OSError as error:
                self._report(error)
                continue
            most: int = max(count for count in counts if count is not None)
            self._done = most if self._done is None else self._done
            self.process.train_with(members)
            self.on_change()
            return most
