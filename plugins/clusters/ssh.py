"""Starting a run on a list of hosts, through the user's own ssh and its config."""

import os
import shlex
import shutil
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.comm import EVERYWHERE
from runner.contracts import Placement
from runner.errors import InputError

from .rendezvous import ports_for, token

# No tty and no prompts, since several hosts start at once.
OPTIONS = ("-T", "-o", "BatchMode=yes")


@dataclass(frozen=True)
class Ssh:
    hosts: Sequence[str] | str
    hosts_file: str | None
    command: Sequence[str]
    python: str | None
    workdir: str | None
    address: str | None
    interface: str | None
    port: int | None

    def join(self, wanted: Mapping[str, int]) -> Placement:
        hosts, devices = self._hosts(), wanted.get("trainer.devices", 1)
        if shutil.which(self.command[0]) is None:
            raise InputError(f"cluster=ssh needs the program {self.command[0]}. Install it, or set cluster.command.")
        job_token = token("ssh", uuid.uuid4())
        # One word for whichever login shell the host has. The experiment itself travels on standard input.
        remote = shlex.join(["sh", "-c", self._script()])
        return Placement(
            name="cluster=ssh",
            tasks=[f"host {host}" + (f" (task {n})" if hosts.count(host) > 1 else "") for n, host in enumerate(hosts)],
            index=0,
            replicas=[devices] * len(hosts),
            counts={"trainer.nodes": len(hosts)},
            host=self.address or "",
            ports=[self.port] if self.port else ports_for(job_token),
            bind=EVERYWHERE,
            token=job_token,
            replicas_on_host=devices,
            commands=[[*self.command, *OPTIONS, host, remote] for host in hosts],
        )

    def _script(self) -> str:
        """The shell command for a host. It uses our folder and Python if it has them, else its home and its python3."""
        folder = f"cd {_path(self.workdir)} || exit 2" if self.workdir else f"cd {_path(os.getcwd())} 2>/dev/null"
        python = f"p={_path(self.python)}" if self.python else f'p={_path(sys.executable)}; test -x "$p" || p=python3'
        return f'{folder}; {python}; exec "$p" -m runner.launch.remote'

    def _hosts(self) -> list[str]:
        if self.hosts and self.hosts_file:
            raise InputError("cluster.hosts and cluster.hosts_file are both set. Keep one.")
        if isinstance(self.hosts, str) and os.path.isfile(self.hosts):
            hosts = _read_hosts(self.hosts)
        elif self.hosts_file:
            hosts = _read_hosts(self.hosts_file)
        else:
            hosts = [self.hosts] if isinstance(self.hosts, str) else list(self.hosts)
        if not hosts:
            raise InputError(
                "cluster=ssh has no hosts. Set cluster.hosts=[a,b,c], or cluster.hosts_file to a file of them."
            )
        for host in hosts:
            if not _is_host(host):
                raise InputError(
                    f"{host!r} is not a host's name. Give one host or user@host for each node, and nothing else: "
                    "ports belong in your ssh config, and devices in trainer.devices."
                )
        return hosts


def _is_host(text: str) -> bool:
    # ssh would take host:22 for a name. An IPv6 address has several colons, and a URL may carry a port.
    has_port = text.count(":") == 1 and not text.startswith("ssh://")
    is_word = bool(text) and all(char.isalnum() or char in "@.:-_%/[]+" for char in text)
    return is_word and not has_port and not text.startswith("-")


def _read_hosts(path: str) -> list[str]:
    from ..data.charsets import find_charset  # Imported late, since few runs have a hosts file.

    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(
            f"The hosts file {path} cannot be read: {error}. Name a file with one host per line."
        ) from error
    # A comment may be in any encoding. A garbled host name is refused later.
    text = content.decode(find_charset(content, "utf-8"), "replace").removeprefix("\ufeff")
    return [host for line in text.splitlines() if (host := line.partition("#")[0].strip())]


def _path(path: str) -> str:
    """Quote a path for the shell, except for a leading ~, which means the home folder on that host."""
    return '"$HOME"' + shlex.quote(path[1:]) if path == "~" or path.startswith("~/") else shlex.quote(path)
