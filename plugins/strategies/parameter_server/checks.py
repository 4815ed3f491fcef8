"""The doctor's look at each link between a worker and a server."""

import time

import torch

from runner.contracts import Member
from runner.engine import Experiment, probes

from .link import Link, Message, connect, listen


def examine(experiment: Experiment, servers: int) -> None:
    process = experiment.process
    if process.member.role == "server":
        return listen(process, _echo)
    if process.member.rank:  # One worker at a time, so that they do not share a server's bandwidth.
        before = Member("worker", process.member.rank - 1)
        process.shared(f"{before} examined", f"waiting for {before}")
    for server in range(servers):
        link = connect(process, server)
        with process.waiting("timing the links"):
            small = min(_round_trip(link, 1) for _ in range(probes.ROUND_TRIPS))
            large = min(_round_trip(link, probes.BULK_VALUES) for _ in range(2))
        probes.report_speed(process, str(process.member), f"server {server}", "TCP", small, large)


def _echo(link: Link, _: Message) -> None:
    while True:
        link.send(link.receive())


def _round_trip(link: Link, values: int) -> float:
    message, began = {"values": torch.ones(values)}, time.perf_counter()
    link.ask(message)
    return time.perf_counter() - began
