"""Which address and interface a process uses to reach the others."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from runner.errors import InputError

LOOPBACK = "127.0.0.1"
EVERYWHERE = ""
RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Network:
    """The run's addresses as one host sees them. The defaults are those of a local run."""

    address: str = LOOPBACK
    """This host's own, on the route between it and the leader's host."""
    bind: str = LOOPBACK
    leader: str = LOOPBACK
    """The leader's host."""
    advertised: str | None = None
    """Where others reach this host; None on the leader's host, which each knows by an address of its own."""

    def listen(self) -> socket.socket:
        return listen(self.bind, 0)

    @property
    def interface(self) -> str:
        for name, addresses in psutil.net_if_addrs().items():
            for entry in addresses:
                own = entry.address.partition("%")[0]
                if own == self.address or (own == LOOPBACK and is_loopback(self.address)):
                    return name
        raise InputError(
            f"No interface of {socket.gethostname()} has the address {self.address}. Set cluster.interface."
        )


def listen(address: str, port: int) -> socket.socket:
    if address == EVERYWHERE and socket.has_dualstack_ipv6():
        return socket.create_server(
            (address, port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """Until the listener is closed, call `handle` on a thread for each connection. An OSError closes that one."""

    def follow(connection: socket.socket) -> None:
        try:
            handle(connection)
        except OSError:
            connection.close()

    def accept() -> None:
        while listener.fileno() != -1:
            try:
                threading.Thread(target=follow, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, until idle connections time out.
                time.sleep(RETRY_SECONDS)

    threading.Thread(target=accept, daemon=True).start()


def plain(address: str) -> str:
    """Remove the IPv6 prefix that a dual-stack socket gives IPv4 addresses."""
    return address.removeprefix("::ffff:")


def is_loopback(host: str) -> bool:
    """Judged without resolving the name, since a host's own name often resolves to loopback on that host alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_remote(connection: socket.socket) -> bool:
    """Whether its other end is on another host."""
    ours, theirs = plain(connection.getsockname()[0]), plain(connection.getpeername()[0])
    return theirs != ours and not is_loopback(theirs)


def address_of(interface: str) -> str:
    interfaces = psutil.net_if_addrs()
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in interfaces.get(interface, ()):
            if entry.family == family and "%" not in entry.address:
                return entry.address
    fault = "has no address" if interface in interfaces else "does not exist"
    raise InputError(
        f"cluster.interface={interface} {fault} on {socket.gethostname()}, whose interfaces are "
        f"{', '.join(sorted(interfaces))}.\nName one of them, or leave it unset to follow the route to the first host."
    )
