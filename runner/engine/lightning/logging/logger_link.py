"""Sending the user's logger calls to the logger plugin, which runs in the supervisor."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, reduce
from pathlib import Path
from typing import Any

from hydra.utils import get_object

from runner.comm.channel import MAX_LINE_BYTES
from runner.engine.device.capture import prevent_capture
from runner.engine.device.randomness import own_randomness
from runner.engine.lightning.logging.images import ImageClient
from runner.engine.step import logger_calls
from runner.errors import InputError
from runner.runtime.process import Process

# The text is quoted once more on its way, which at worst doubles it.
LONGEST_MESSAGE = MAX_LINE_BYTES // 2 - 1024
NO_LOGGER = "this run's logger takes no such calls. Set logger=wandb or logger=tensorboard."


class Unavailable(InputError, AttributeError):
    """Raised for what the logger cannot offer. It is an AttributeError too, so that `hasattr` works."""


class Link:
    """The `LoggerLink` of this process."""

    def __init__(self, process: Process) -> None:
        self._process, self._pid = process, os.getpid()
        self.described = process.assignment.logger_client
        self._warned: set[str] = set()

    @property
    def folder(self) -> Path | None:
        return Path(folder) if (folder := self._process.assignment.folder) else None

    @property
    def step(self) -> int:
        return self._process.step

    @property
    def counts(self) -> bool:
        """Whether a call that is made now is to be logged."""
        if os.getpid() != self._pid:  # A loader's worker, whose messages would cut into this process's.
            return False
        calls = logger_calls.current()
        return calls.counts if calls else self._process.is_leader

    def send(self, message: Any) -> None:
        text = json.dumps(message)
        if len(text) > LONGEST_MESSAGE:
            raise ValueError(f"it holds {len(text) >> 20} MiB, and a call can carry {LONGEST_MESSAGE >> 20}")
        if calls := logger_calls.current():
            calls.made.append(text)
        else:
            self.deliver(text)

    def deliver(self, text: str) -> None:
        if self._process.is_leader:
            self._process.emit("logger_call", text=text, step=self.step)

    def call(self, path: Sequence[str], arguments: Sequence[Any], named: dict[str, Any]) -> None:
        """Call the logger client's method at `path`. Its errors never reach the caller."""
        prevent_capture("the step calls the logger")
        self._call(path, arguments, named)
        if path[-1] == "add_figure" and named.get("close", True):
            _close_figures([*arguments, *named.values()])

    def _call(self, path: Sequence[str], arguments: Sequence[Any], named: dict[str, Any]) -> None:
        if not self.counts:
            return
        if self._process.assignment.mode.evaluates:
            return self.drop(path, "evaluate has no logger, and leaves the run's folder as it is.")
        try:
            with own_randomness():  # The other processes skip this call.
                if (method := reduce(lambda owner, name: getattr(owner, name, None), path, self._client)) is None:
                    return self.drop(path, "this run's logger has no such method." if self.described else NO_LOGGER)
                method(*arguments, **named)
        except Exception as error:
            self.drop(path, f"{type(error).__name__}: {error}")

    def drop(self, path: Sequence[str], reason: str) -> None:
        if (name := ".".join(path)) not in self._warned:
            self._warned.add(name)
            self._process.note(f"A call of self.logger.{name} is dropped: {reason}")

    @cached_property
    def _client(self) -> Any:
        if not self.described:
            return ImageClient(self.send, lambda path: self.drop(path, NO_LOGGER))
        return get_object(self.described.target)(self)


def _close_figures(values: Sequence[Any]) -> None:
    """Close matplotlib figures, as SummaryWriter does. Those of skipped calls would pile up in pyplot."""
    for value in values:
        if isinstance(value, list):
            _close_figures(value)
        elif (pyplot := sys.modules.get("matplotlib.pyplot")) and isinstance(value, pyplot.Figure):
            pyplot.close(value)


@cache
def _link_of(process: Process) -> Link:
    return Link(process)


def link() -> Link | None:
    return _link_of(Process.current) if Process.current else None


class Relayed:
    """A proxy for an attribute of the logger's client. It has no state, so a module may keep, copy and save it."""

    _path: tuple[str, ...]

    def __init__(self, *path: str) -> None:
        vars(self)["_path"] = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse_reading(name)
        ours = link() if self._path == ("experiment",) else None
        attributes = (ours and ours.described and ours.described.attributes) or {}
        return attributes.get(name, Relayed(*self._path, name))

    def __call__(self, /, *arguments: Any, **named: Any) -> None:
        if ours := link():
            ours.call(self._path, arguments, named)

    def __setattr__(self, name: str, value: Any) -> None:
        Relayed(*self._path, "set_attribute")(name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        Relayed(*self._path, "__setitem__")(key, value)

    def __getitem__(self, key: Any) -> "Relayed":
        self._refuse_reading(key)
        return Relayed(*self._path, "__getitem__")

    def _refuse_reading(self, name: Any) -> None:
        """Refuse to read wandb's config, or training would continue with a proxy in place of the value."""
        if self._path == ("experiment", "config") and name not in ("update", "setdefaults"):
            raise Unavailable(f"wandb's config can be written here, but {name} cannot be read.\nUse self.hparams.")

    def __iter__(self) -> Iterator[Any]:
        """Iterate over nothing. Otherwise Python would call `__getitem__` forever."""
        return iter(())

    def __repr__(self) -> str:
        return f"self.logger.{'.'.join(self._path)}"
