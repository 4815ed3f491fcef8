"""What Gloo and NCCL are told. NCCL itself is not run."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from runner.errors import InputError
from runner.plugins.strategies.ddp.interfaces import GLOO, NCCL, peer_variables, socket_variables
from tests.support.runs import ddp

STALE = [(GLOO, "ib1"), (GLOO, "eth0,ib1"), (GLOO, "bare0"), (NCCL, "ens"), (NCCL, "=ib"), (NCCL, "^lo,eth,ib")]


@pytest.fixture
def replica(monkeypatch):
    """replica("lo") is one of a local run, on a host with three interfaces and a fourth without an address."""
    families = {"lo": socket.AF_INET, "eth0": socket.AF_INET, "ib0": socket.AF_INET6, "bare0": psutil.AF_LINK}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {k: [SimpleNamespace(family=v)] for k, v in families.items()})

    def replica(interface):
        notes, address = [], {"lo": "127.0.0.1", "eth0": "192.0.2.1"}[interface]
        network = SimpleNamespace(interface=interface, address=address)
        return SimpleNamespace(network=network, notes=notes, note=notes.append)

    return replica


@pytest.mark.parametrize("environment", [{}, {GLOO: "", NCCL: ""}])
def test_unset_variables_take_the_runs_interface(replica, environment):
    assert socket_variables(environment, replica("eth0"), on_gpu=True) == {GLOO: "eth0", NCCL: "=eth0"}


@pytest.mark.parametrize("nccl", ["^docker,lo", "ib", "=ib0", "ens,eth", "^=lo,eth,ib"])
@pytest.mark.parametrize("interface", ["lo", "eth0"])
def test_a_users_choice_stands(replica, interface, nccl):
    chosen = {GLOO: "ib0,eth0", NCCL: nccl}
    assert socket_variables(chosen, replica(interface), on_gpu=True) == chosen


@pytest.mark.parametrize(("name", "value"), STALE)
def test_a_stale_choice_is_refused_on_a_cluster_and_passed_over_on_one_host(replica, name, value):
    with pytest.raises(InputError, match="Name one of eth0, ib0, lo, or unset"):
        socket_variables({name: value}, replica("eth0"), on_gpu=True)
    local = replica("lo")
    assert socket_variables({name: value}, local, on_gpu=True) == {GLOO: "lo", NCCL: "=lo"}
    assert [note.split()[0] for note in local.notes] == [f"{name}={value}"]


def test_nccls_variable_is_no_concern_of_a_cpu(replica):
    assert socket_variables({NCCL: "ens"}, replica("eth0"), on_gpu=False)[NCCL] == "ens"


@pytest.mark.slow
def test_a_local_run_trains_despite_a_stale_interface(launch):
    run = launch(*ddp(2), "batch.slices=2", "trainer.max_steps=2", env={GLOO: "absent0"}).wait()
    assert run.output.count("GLOO_SOCKET_IFNAME=absent0 names an interface") == 1
    assert run.summary["steps"] == 2


@pytest.mark.parametrize(
    ("environment", "views", "is_avoided"),
    [
        ({"SLURM_STEP_ID": "0"}, [("a", 1), ("a", 1), ("b", 1)], True),
        ({"SLURM_STEP_ID": "0"}, [("a", 2), ("a", 2), ("b", 1)], False),
        ({"SLURM_STEP_ID": "0", "NCCL_P2P_DISABLE": "0"}, [("a", 1), ("a", 1)], False),
        ({}, [("a", 1), ("a", 1)], False),
    ],
    ids=["--gpus-per-task=1", "--gpus-per-node", "the user's choice", "CUDA_VISIBLE_DEVICES alone"],
)
def test_peer_copies_are_avoided_where_slurm_hides_the_peers(environment, views, is_avoided):
    notes = []
    assert peer_variables(environment, views, notes.append).get("NCCL_P2P_DISABLE") == ("1" if is_avoided else None)
    assert ["--gpus-per-node" in note for note in notes] == [True] * is_avoided


def test_nccl_conf_is_read_in_nccls_order_and_only_across_hosts(replica, tmp_path, monkeypatch):
    for name, text in {"site": f"#{NCCL}=lo\n{NCCL}=ib\n", ".nccl.conf": f"{NCCL}==ib0\r\n", "named": ""}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("runner.plugins.strategies.ddp.interfaces.SITE_FILE", tmp_path / "site")
    monkeypatch.setattr("pwd.getpwuid", lambda _: SimpleNamespace(pw_dir=tmp_path))

    def chosen(interface, **variables):
        return socket_variables(variables, replica(interface), on_gpu=True)[NCCL]

    assert (chosen("eth0"), chosen("eth0", NCCL_CONF_FILE=str(tmp_path / "named"))) == ("=ib0", "ib")
    assert (chosen("eth0", **{NCCL: "eth"}), chosen("lo")) == ("eth", "=lo")
