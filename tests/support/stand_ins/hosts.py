"""Separate hosts on one machine: each has its own network, name, /etc/hosts, working folder and sshd.

The namespaces have no names and no route out, so any number of sets can exist at once. Needs root.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.runs import DEADLINE, REPOSITORY, Command, is_alive, wait_until

PROGRAMS = ("unshare", "nsenter", "ip", "tc", "nft", "ssh", "ssh-keygen", "sshd")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
# Two separate networks. Names resolve to addresses on the first.
SUBNETS = {"eth0": "10.77.0", "eth1": "10.77.1"}


class UnavailableError(Exception):
    """This machine cannot make hosts."""


class Namespace:
    def __init__(self):
        # The holder ends with its input, so it cannot outlive us.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (answer := self._holder.stdout.readline().strip()) != "ready":
            self._holder.communicate(timeout=DEADLINE)
            raise UnavailableError(f"no network namespace can be made: {answer}")
        self.pid = self._holder.pid
        self._identity = os.readlink(f"/proc/{self.pid}/ns/net")
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]

    def shell(self, script):
        command, env = [*self._enter, "sh", "-ec", script], {"PATH": SEARCH_PATH}
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True, timeout=DEADLINE).stdout

    def processes(self):
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != self.pid and os.readlink(f"/proc/{pid}/ns/net") == self._identity:
                    found.append(psutil.Process(pid))
        return list(filter(is_alive, found))

    def close(self):
        def emptied():
            left = self.processes()
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return not left

        wait_until(emptied)
        self._holder.communicate(timeout=DEADLINE)


class Host(Namespace):
    """Its working folder has the same path on every host. From outside it is `folder`."""

    def __init__(self, root, name, number):
        super().__init__()
        self.root, self.name, self.number = root, name, number
        self.folder = root / name
        self.env = {"HOME": str(root / "work"), "PYTHONPATH": str(REPOSITORY), "WANDB_MODE": "offline"}
        self.env["LOCKSTEP_SECRET"] = "made-up"  # The hosts share no folder.
        self._started = []

    def address(self, interface="eth0"):
        return f"{SUBNETS[interface]}.{self.number}"

    @property
    def prefix(self):
        """Put before any command, to run it on this host."""
        return [*self._enter, "env", f"--chdir={self.root / 'work'}", *(f"{k}={v}" for k, v in self.env.items())]

    def start(self, command, **options):
        self._started.append(subprocess.Popen([*self.prefix, *map(str, command)], **options))
        return self._started[-1]

    def launch(self, *arguments, env=None, folder="run", torchrun=None):
        """`python -m runner`, or with a list of torchrun's options, `torchrun OPTIONS -m runner`."""
        script = f'exec "$0" -m torch.distributed.run {shlex.join(torchrun or ())} "$@"'
        prefix = [*self.prefix, *(["sh", "-c", script] if torchrun else [])]
        command = Command(arguments, self.root, self.folder / folder, env, prefix)
        self._started.append(command.process)
        return command

    def start_sshd(self):
        options = {
            "ListenAddress": self.address(),
            "PidFile": "/run/sshd.pid",
            "AuthorizedKeysFile": self.root / "key.pub",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "SetEnv": " ".join(f'"{key}={value}"' for key, value in self.env.items()),
        }
        log = self.root / f"{self.name}.sshd.log"
        command = [shutil.which("sshd", path=SEARCH_PATH), "-D", "-f", os.devnull, "-E", log, "-h", self.root / "key"]
        sshd = self.start([*command, *(f"-o{key}={value}" for key, value in options.items())])
        wait_until(lambda: sshd.poll() is not None or (log.exists() and "listening" in log.read_text()))
        if sshd.poll() is not None:
            raise UnavailableError(f"sshd does not start: {log.read_text() if log.exists() else sshd.returncode}")

    def work(self):
        """Every process here but sshd's."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [] if process.name().startswith("sshd") else [process]
        return found

    def cut(self):
        """Packets vanish, and neither end is told."""
        chains = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} != "lo" drop; }};'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self.shell(f"echo 'table inet cut {{ {' '.join(chains)} }}' | nft -f -")

    def heal(self):
        self.shell("nft delete table inet cut")

    def shape(self, rate, interface="eth0"):
        """Limits what this host sends, to a rate such as 100mbit."""
        self.shell(f"tc qdisc replace dev {interface} root tbf rate {shlex.quote(rate)} burst 128kb latency 100ms")

    def traffic(self, interface="eth0"):
        """Bytes so far, as (received, sent)."""
        lines = (line.partition(":") for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines())
        counters = {name.strip(): numbers.split() for name, _, numbers in lines}[interface]
        return int(counters[0]), int(counters[8])

    def close(self):
        super().close()
        for process in self._started:
            process.wait(DEADLINE)


@contextmanager
def hosts(root, count):
    """host0, host1 and so on, on a switch. As on Debian, a host's own name resolves to loopback there."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]:
        raise UnavailableError(f"not installed: {', '.join(missing)}")
    (root / "work").mkdir(parents=True)
    with ExitStack() as stack:
        switch, made = Namespace(), []
        stack.callback(switch.close)
        for index in range(count):
            made.append(Host(root, f"host{index}", index + 1))
            stack.callback(made[-1].close)
        try:
            for interface in SUBNETS:
                switch.shell(f"ip link add br-{interface} type bridge; ip link set br-{interface} up")
            for host in made:
                _plug_in(host, switch)
                _furnish(host, made)
        except subprocess.CalledProcessError as error:
            raise UnavailableError(f"a host cannot be set up: {error.stderr}") from error
        _write_ssh_config(root)
        yield made


def _plug_in(host, switch):
    for interface in SUBNETS:
        port = f"{host.name}-{interface}"
        switch.shell(
            f"ip link add {port} type veth peer name {interface} netns {host.pid}\n"
            f"ip link set {port} master br-{interface} up"
        )
        host.shell(f"ip address add {host.address(interface)}/24 dev {interface}; ip link set {interface} up")


def _furnish(host, everyone):
    host.folder.mkdir()
    names = host.root / f"{host.name}.hosts"
    lines = [f"{'127.0.1.1' if other is host else other.address()} {other.name}" for other in everyone]
    names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
    host.shell(
        f"ip link set lo up; hostname {host.name}\n"
        f"mount --bind {shlex.quote(str(names))} /etc/hosts\n"
        f"mount --bind {shlex.quote(str(host.folder))} {shlex.quote(str(host.root / 'work'))}\n"
        "mount -t tmpfs tmpfs /run; mkdir -m 755 /run/sshd"
    )


def _write_ssh_config(root):
    """For `ssh -F root/ssh_config`. One throwaway key serves the user and the hosts."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "key"], check=True, timeout=DEADLINE)
    (root / "known_hosts").write_text(f"* {(root / 'key.pub').read_text()}")
    (root / "ssh_config").write_text(
        f'IdentityFile "{root}/key"\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile "{root}/known_hosts"\n'
    )
