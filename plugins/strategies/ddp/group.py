"""The replicas' process groups: Gloo for messages, and NCCL for tensors where each replica has a GPU of its own."""

import os
import socket
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from runner.comm import LOOPBACK
from runner.engine import Process, decode, encode, message_size
from runner.errors import InputError
from runner.internals.torch import default_group

from .checks import check_collectives
from .interfaces import peer_variables, socket_variables
from .mesh import Mesh

# The supervisor's watchdog is the deadline. It can tell a long evaluation from a hang, and a collective cannot.
COLLECTIVE_TIMEOUT = timedelta(days=7)
FIRST_CAPACITY = 512
# Beyond this, a mesh would make each replica's connections grow, and the traffic of the step's message too.
MAX_MESHED_REPLICAS = 8
# The size of DistributedDataParallel's first bucket. It can overlap nothing with the backward pass of a smaller model.
MAX_MESHED_BYTES = 2**20


class Group:
    def __init__(self, process: Process, device: torch.device, backend: str = "auto") -> None:
        self.process = process
        self.rank, self.size = process.assignment.members.index(process.member), len(process.assignment.members)
        os.environ.update(socket_variables(os.environ, process, device.type == "cuda"))
        store = self._store()
        with process.waiting("connecting to the other replicas"):
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=self.size, timeout=COLLECTIVE_TIMEOUT
            )
        self.world = dist.group.WORLD
        check_collectives(process, dist.group.WORLD, torch.device("cpu"))
        self._capacities: dict[str, int] = {}
        # By identity, since Slurm may show each task its own GPU as number 0.
        gpus = self.gather(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        self._all_on_cpus = not any(gpus)
        self.device, self.tensors = torch.device("cpu"), dist.group.WORLD
        shares_gpus = len(set(gpus)) < self.size
        if backend == "nccl" and None in gpus:
            raise InputError(
                f"strategy.backend=nccl needs GPUs, and replica {gpus.index(None)} has none. Set strategy.backend=auto."
            )
        if backend == "nccl" or (backend == "auto" and None not in gpus and not shares_gpus):
            if shares_gpus:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
                os.environ.update(NCCL_HOSTID=f"replica-{self.rank}", NCCL_IB_DISABLE="1")
            else:
                views = self.gather([socket.gethostname(), torch.cuda.device_count()])
                os.environ.update(peer_variables(os.environ, views, process.note))
            with process.waiting("connecting the GPUs"):
                self.device, self.tensors = device, dist.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)
            check_collectives(process, self.tensors, device)
        elif backend == "auto" and device.type == "cuda":
            process.note("The replicas outnumber the GPUs, so they share them and sum over Gloo rather than NCCL.")

    @cached_property
    def mesh(self) -> Mesh | None:
        """The direct TCP links between replicas. The first access connects them, so all must make it together."""
        return Mesh.connected(self.process) if self.size <= MAX_MESHED_REPLICAS else None

    def mesh_for(self, size: int) -> Mesh | None:
        """The mesh, if it is the faster way to sum `size` bytes. Every replica gets the same answer."""
        return self.mesh if self._all_on_cpus and size <= MAX_MESHED_BYTES else None

    def gather(self, value: Any, topic: str = "") -> list[Any]:
        """Each replica's value. Messages of one `topic` have like sizes, so one collective is nearly always enough."""
        if self.size == 1:
            return [value]
        message = bytearray().join(encode(value))
        capacity = self._capacities.get(topic, FIRST_CAPACITY)
        while True:
            ours = torch.frombuffer(message[:capacity].ljust(capacity), dtype=torch.uint8)
            everyone = torch.empty(self.size, capacity, dtype=torch.uint8)
            with self.process.waiting("waiting for the other replicas"), default_group(self.world):
                dist.all_to_all_single(everyone, ours.repeat(self.size).view(self.size, capacity))
            needed = max(message_size(row) for row in everyone.numpy())
            if needed <= capacity:
                return [decode(row) for row in everyone]
            capacity = -(-(needed + needed // 8) // 64) * 64
            if topic:
                self._capacities[topic] = capacity

    def exchange(self, value: Any, topic: str) -> list[Any]:
        """A faster `gather` for a step's small messages. Never call it while gradients are summed over the mesh."""
        return self.mesh.gather(value) if self.mesh else self.gather(value, topic)

    def broadcast(self, value: Any, source: int) -> Any:
        ours = self.rank == source
        message = torch.frombuffer(bytearray().join(encode(value if ours else None)), dtype=torch.uint8)
        size = torch.tensor([len(message)])
        with self.process.waiting(f"waiting for {self.process.assignment.members[source]}"), default_group(self.world):
            dist.broadcast(size, source)
            message = message if ours else torch.empty(int(size), dtype=torch.uint8)
            dist.broadcast(message, source)
        return value if ours else decode(message)

    def _store(self) -> dist.Store:
        network = self.process.network
        if self.rank:
            address, port = self.process.shared("store", "waiting for replica 0")
            with self.process.waiting("connecting to replica 0"):
                return dist.TCPStore(address or network.leader, port, timeout=COLLECTIVE_TIMEOUT)
        # Given only an address, TCPStore would listen on every interface.
        address, listener = network.bind or LOOPBACK, network.listen()
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            address,
            port,
            is_master=True,
            timeout=COLLECTIVE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.process.share("store", [network.advertised, port])
        return store
