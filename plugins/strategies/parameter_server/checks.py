"""The doctor's test of each link to a server."""

import torch
from torch import Tensor

from runner.comm import Channel
from runner.contracts import Member
from runner.engine import Experiment, Process, probes

from ..link import BACK, OUT, connect, listen, time_link


def examine(experiment: Experiment, servers: int) -> None:
    process, member = experiment.process, experiment.process.member
    if member.role == "server":
        listen(process, lambda link, _: link.emit("verdict", fault=_time(link, BACK, OUT)[1]))
        targets = range(1, servers) if process.is_leader else range(0)
    else:  # One process at a time, so that they do not share a server's bandwidth.
        before = Member("worker", member.rank - 1) if member.rank else Member("server", 0)
        process.shared(f"{before} examined", f"waiting for {before}")
        targets = range(servers)
    for server in targets:
        _examine_link(process, server)


def _examine_link(process: Process, server: int) -> None:
    link, ends = connect(process, Member("server", server)), (str(process.member), f"server {server}")
    with process.waiting("timing the links"):
        seconds, fault_here = _time(link, OUT, BACK)
        faults = {ends: link.receive()["fault"], (ends[1], ends[0]): fault_here}
    for (source, target), fault in faults.items():
        if fault:
            probes.report_fault(process, source, target, fault, between_gpus=False)
    probes.report_speed(process, *ends, "TCP", *seconds)


def _time(link: Channel, ours: int, theirs: int) -> tuple[list[float], str | None]:
    def memory(tensor: Tensor) -> memoryview:
        return tensor.view(torch.uint8).numpy().data

    send, receive = (lambda tensor: link.write(memory(tensor))), (lambda tensor: link.read_into(memory(tensor)))
    return time_link(send, receive, ours, theirs, torch.device("cpu"))
