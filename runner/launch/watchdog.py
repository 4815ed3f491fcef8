"""Telling a stuck process from those that merely wait for it."""

import signal
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runner.comm import Message
from runner.contracts import Config, Member
from runner.runtime.heartbeat import LOADING, SCRIPT, STARTING

# A user's loader may download for a long time without telling us, and importing torch can be slow.
LOADING_TIMEOUTS = 12
STARTING_SECONDS = 300
LOG_LINES = 12
LOG_LINE_LENGTH = 1000
# Lets a waiting process with its own timeout report first.
DEADLOCK_MARGIN_SECONDS = 2


@dataclass
class ProcessState:
    """What the supervisor knows of one process. Times are on the supervisor's clock."""

    member: Member
    host: str
    beat_at: float = field(default_factory=time.monotonic)
    """When it last showed that it is scheduled."""
    moved_at: float = field(default_factory=time.monotonic)
    """When its main thread last moved on."""
    pid: int | None = None
    place: Message = field(default_factory=lambda: {"beats": 0, "ticks": 0, "step": 0, "phase": STARTING})
    facts: Config = field(default_factory=dict)
    """What it found in the experiment, once it has loaded that."""
    admitted: bool = False
    """It has been told to train."""
    dropped: bool = False
    """The run goes on without it."""
    ended: bool = False
    is_lost: bool = False
    """Its host has gone."""
    uses_graphs: bool = False
    pending_failure: tuple[float, str] | None = None
    """It has lost a peer. That is shown, with this message, only if no cause turns up before this time."""
    subscriptions: set[str] = field(default_factory=set)
    """The keys of the store that it has asked for."""
    stack: str | None = None
    log: deque[str] = field(default_factory=lambda: deque(maxlen=LOG_LINES))

    def __str__(self) -> str:
        return f"{self.member} (on {self.host}" + (f", pid {self.pid})" if self.pid else ")")

    @property
    def where(self) -> str:
        step = f"at step {self.place['step']}, " if self.place["step"] else ""
        return f"{step}while {self.place['phase']}"

    @property
    def waiting(self) -> bool:
        return bool(self.place.get("waiting"))

    @property
    def was_killed(self) -> bool:
        """Whether a user, a scheduler or the system killed it, rather than a fault of its own."""
        return self.place.get("code") == -signal.SIGKILL

    def observe(self, message: Message) -> None:
        """Keep what one of its events says about the process."""
        match message["kind"]:
            case "started":
                self.pid, self.host = message["pid"], message["host"]
            case "heartbeat":
                if message["beats"] != self.place["beats"]:
                    self.beat_at = time.monotonic()
                if message["ticks"] != self.place["ticks"]:
                    self.moved_at = time.monotonic()
                self.place = message
            case "output":
                self.log.extend(
                    line[-LOG_LINE_LENGTH:] for line in message["text"].rsplit("\n", LOG_LINES)[-LOG_LINES:]
                )
            case "stack":
                self.stack = message["text"]
            case "ready":
                self.facts = message["facts"]
            case "subscribe":
                self.subscriptions.add(message["key"])
            case "uses_graphs":
                self.uses_graphs = message["value"]
            case "lost":
                self.ended = self.is_lost = True
            case "exit":
                self.ended, self.place = True, message

    def allowed_silence(self, timeout: float) -> float:
        if self.place["phase"] == STARTING:
            return max(timeout, STARTING_SECONDS)
        return timeout * LOADING_TIMEOUTS if self.place["phase"] in (LOADING, SCRIPT) else timeout

    def is_frozen(self, now: float, timeout: float) -> bool:
        # Loading may hold the interpreter's lock, which stops the heartbeat as well.
        return now - self.beat_at > self.allowed_silence(timeout)

    def is_stuck(self, now: float, timeout: float) -> bool:
        return self.is_frozen(now, timeout) or (
            not self.waiting and now - self.moved_at > self.allowed_silence(timeout)
        )

    def exit_message(self, code: int | None) -> str:
        if code is None:
            cause = "was lost, with the process that forked it,"
        elif code < 0:
            names = {known.value: f" ({known.name})" for known in signal.Signals}  # Real-time signals have none.
            cause = f"was killed by signal {-code}{names.get(-code, '')}"
        else:
            cause = f"exited with code {code}"
        hint = "\nThe system sends SIGKILL when memory runs out." if code == -9 else ""
        return f"{self} {cause} {self.where}.{hint}{self._last_lines()}"

    def lost_host_message(self, cause: str) -> str:
        return f"{cause}. It ran {self}, last seen {self.where}.{self._last_lines()}"

    def _last_lines(self) -> str:
        return f"\nIts last log lines:{quoted(self.log)}" if self.log else ""

    def diagnosis(self, now: float, timeout: float) -> str:
        if self.stack is None:
            state = "It does not answer, so it is frozen, swapped out or inside a native call."
        else:
            state = f"Its Python stack:\n{self.stack.rstrip()}"
        silence = f"no progress for {now - self.moved_at:.0f} s (trainer.timeout={timeout:g})"
        return f"{self} is stuck {self.where}: {silence}.\n{state}"


def quoted(lines: Iterable[str]) -> str:
    """Another program's output, set off below the line of a message."""
    return "".join(f"\n  | {line}" for line in lines)


def deadlocked(living: Sequence[ProcessState], now: float, timeout: float) -> bool:
    """Whether every process has been waiting for another for longer than `timeout`."""
    return bool(living) and all(
        one.waiting and now - one.moved_at > timeout + DEADLOCK_MARGIN_SECONDS for one in living
    )
