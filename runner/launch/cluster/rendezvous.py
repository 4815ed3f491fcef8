"""How the other tasks find the first, and which of them it admits.

The first task speaks first, with the job's token, so that a task reveals nothing to another job or another service.
Then both prove that they know the run's secret, and only after that does the first task read a message.
"""

import errno
import socket
from contextlib import ExitStack, suppress

from pydantic import BaseModel, ValidationError

from runner.comm import Channel, Message, network
from runner.config.identity import declared, differences, experiment_settings, key_of
from runner.config.job import Job
from runner.contracts import Config, Placement
from runner.errors import InputError
from runner.launch.cluster.secret import Authenticator, prove, unprotected
from runner.runtime import instructions
from runner.text import shown

# Raise it whenever what tasks or replicas send each other changes.
PROTOCOL = 6
CONNECT_SECONDS = 2
HELLO_SECONDS = 10


class Hello(BaseModel, strict=True):
    """A task's answer to the greeting."""

    token: str
    task: int
    settings: Config | None
    own_keys: list[str]
    """The settings that it has taken from its host's GPUs. The first task's hold."""
    instructions: dict[str, str]
    address: str
    """Its own."""
    chosen: bool
    """Whether cluster.interface chose that."""
    leader: str
    """The first task's address, as it was reached."""
    fault: str | None


def check_protocol(peer: str, message: Message) -> None:
    if message.get("protocol") != PROTOCOL:
        raise InputError(f"{peer} has a different release of Lockstep. Install the same on every host.")


def agreed_settings(job: Job) -> Config | None:
    """The settings that must be equal in all tasks."""
    if job.follows:
        return None
    trainer = job.config["trainer"]
    layout = {"trainer.nodes": trainer["nodes"], "trainer.devices": trainer["devices"]}
    # The data and the model may settle the rest of `batch`, and only the first task knows what a stored run settled.
    typed = set(map(key_of, job.overrides))
    settings = experiment_settings(job.config).items()
    kept = {key: value for key, value in settings if key in typed or not key.startswith("batch.")}
    return {**kept, "strategy._target_": job.config["strategy"]["_target_"], **layout}


def _own_keys(job: Job) -> list[str]:
    typed = set(map(key_of, job.overrides))
    if job.follows or "trainer.devices" in typed:
        return []
    scaled = [f"{group}.{key}" for group in ("scaling", "sharding") for key in declared("scaled", group, job.config)]
    return [key for key in ("trainer.devices", "scaling.factor", *scaled) if key not in typed]


def start_timeout(job: Job) -> tuple[str, float]:
    """The setting that limits the wait for a task's first connection, and its seconds."""
    seconds = job.placement and job.placement.start_timeout
    return ("cluster.start_timeout", seconds) if seconds else ("trainer.timeout", job.config["trainer"]["timeout"])


def listen(placement: Placement) -> socket.socket:
    for port in placement.ports:
        try:
            return network.listen(placement.bind, port)
        except OSError as error:
            fault = error
    cause = "is taken by another program" if fault.errno == errno.EADDRINUSE else f"cannot be opened ({fault})"
    raise InputError(
        f"Port {port} on {placement.host}, where the tasks of {placement.name} are to meet, {cause}.\n"
        "Choose another, in the cluster's description or with cluster.port."
    ) from fault


def connect(job: Job, placement: Placement) -> Channel:
    """Try each port once to reach this job's first task. The OSError says why it was not found."""
    fault: OSError
    for port in placement.ports:
        try:
            channel = Channel(socket.create_connection((placement.host, port), CONNECT_SECONDS))
        except ConnectionRefusedError as error:  # After any other error, the host's other ports would fare no better.
            fault = error
            continue
        greeting = next(iter(channel), {})
        if greeting.get("token") == placement.token:
            with ExitStack() as on_failure:
                on_failure.callback(channel.close)
                check_protocol(placement.tasks[0], greeting)
                channel.connection.settimeout(HELLO_SECONDS)
                has_secret = prove(channel.connection, greeting, job, placement.tasks[0])
                name, is_remote = placement.tasks[placement.index], network.is_remote(channel.connection)
                if not has_secret and (refusal := unprotected(job, name, is_remote)):
                    say_hello(channel, job, placement, refusal)  # So that the first task does not wait for this one.
                    next(iter(channel), None)
                    raise InputError(refusal)
                on_failure.pop_all()
            return channel
        fault = OSError("another job or program answers there" if greeting else "what listens there sent no greeting")
        channel.close()
    raise fault


def say_hello(channel: Channel, job: Job, placement: Placement, fault: str | None = None) -> None:
    interface = job.config["cluster"].get("interface")
    address = network.plain(channel.connection.getsockname()[0])
    try:
        address = network.address_of(interface) if interface else address
    except InputError as error:
        fault = str(error)  # The first task shows it too.
    addresses = {"address": address, "leader": network.plain(channel.connection.getpeername()[0])}
    identity = {"token": placement.token, "task": placement.index, "settings": agreed_settings(job)}
    host = {"own_keys": _own_keys(job), "instructions": instructions.own(job.environment)}
    channel.emit("hello", **identity, **host, **addresses, chosen=bool(interface), fault=fault)


def await_hello(channel: Channel, placement: Placement, authenticator: Authenticator) -> Hello:
    """Raises an OSError unless the peer is a task of this job."""
    channel.connection.settimeout(HELLO_SECONDS)
    channel.emit("greeting", token=placement.token, protocol=PROTOCOL, **authenticator.terms())
    knows_secret = authenticator.challenge(channel.connection)
    with suppress(ValidationError):
        hello = Hello.model_validate(channel.receive())
        if hello.token == placement.token and 0 < hello.task < len(placement.tasks):
            refusal = authenticator.enter(placement, hello.task, knows_secret, network.is_remote(channel.connection))
            hello.fault = hello.fault or refusal
            return hello
    raise ConnectionRefusedError


def objection(hello: Hello, settings: Config | None, tasks: list[str]) -> str | None:
    """Why this task cannot join a first task that has these `settings`."""
    if hello.fault or not (settings and hello.settings):
        return hello.fault
    lines = [
        f"  {key} is {shown(theirs)} there, and {shown(ours)} on {tasks[0]}"
        for key, (ours, theirs) in differences(settings, hello.settings).items()
        if key not in hello.own_keys
    ]
    opening = f"{tasks[hello.task]} was rejected, because it has a different experiment:"
    return "\n".join([opening, *lines, "Start every task with the same overrides and configs."]) if lines else None
