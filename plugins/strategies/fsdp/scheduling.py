"""Scheduling FSDP's collectives, so that each replica can use the model independently.

FSDP needs every replica to enter every unit at the same time. Here replicas first exchange requests, and all of them
serve each one. So a replica may be idle, skip a unit, evaluate fewer slices or generate text on its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from runner.errors import RunError

from ..ddp.group import Group

Serve = Callable[[Any, Mapping[int, Any]], None]
"""Takes what was asked for, and each asking replica's detail by its rank."""


class CollectiveScheduler:
    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.services: dict[str, Serve] = {}
        self.before_meeting: Callable[[str], None] = lambda purpose: None

    def ask(self, service: str, subject: Any, detail: Any = None) -> None:
        """Request a collective. Replicas that ask the same service for the same `subject` in one round share it."""
        self._round([service, subject, detail])

    def meet(self, purpose: str) -> None:
        """Serve the others until all of them have come here. This precedes any other collective."""
        self.before_meeting(purpose)
        while not (purposes := self._round(purpose)):
            pass
        if other := next((rank for rank, one in enumerate(purposes) if one != purposes[0]), 0):
            raise RunError(
                f"At step {self._group.process.step}, replica 0 waits to {purposes[0]}, and replica {other} to "
                f"{purposes[other]}.\nUnder strategy=fsdp, code that reads a weight or a gradient must run on every "
                "replica. Take it out from under the check of the rank."
            )

    def _round(self, ours: str | list[Any]) -> list[str] | None:
        """Exchange and serve one round of requests. If there were none, returns what each replica is waiting for."""
        said = self._group.exchange(ours, "turn")
        requests: dict[str, tuple[str, Any, dict[int, Any]]] = {}
        for rank, one in enumerate(said):
            if not isinstance(one, str):
                service, subject, detail = one
                requests.setdefault(f"{service} {subject}", (service, subject, {}))[2][rank] = detail
        for service, subject, details in requests.values():
            with self._in_order(), torch.no_grad():
                self.services[service](subject, details)
        return None if requests else said

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        """Run collectives on one CUDA stream, since FSDP makes its requests from several."""
        if self._stream is None:
            yield
            return
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            yield
        caller.wait_stream(self._stream)
