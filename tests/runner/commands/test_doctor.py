import re
import socket

import pytest
import torch

from tests.support.devices import gpu_count
from tests.support.runs import ddp
from tests.support.user_code.faulty.diagnosis_parts import SERVER, GpuFault, Line, part, rows, zeroing_link

CPU = "trainer.accelerator=cpu"
# The values that cross before training are 64 KiB, and those that the doctor times are 8 MiB.
ANY_PAYLOAD, BULK_ALONE = 1 << 15, 1 << 20
ZEROS = r"The link from (\w+ \d) to (\w+ \d) is faulty: .*values arrived as zeros"
SUCCESS = "Every value arrived as it was sent"


def links(result):
    found = re.findall(r"^(\w+ \d) <-> (\w+ \d) +(\w+) +(\w+) +[\d,]+ µs +[\d,]+ MB/s$", result.stdout, re.MULTILINE)
    return {(source, target): (transport, verdict) for source, target, transport, verdict in found}


def test_the_table_has_each_replica_and_each_pair(command, tmp_path):
    result = command("doctor", CPU, *ddp(3))
    host, version = re.escape(socket.gethostname()), re.escape(torch.__version__.partition("+")[0])
    listed = re.findall(rf"^replica (\d) +{host} +cpu: .* 127\.0\.0\.1 .*{version}", result.stdout, re.MULTILINE)
    assert listed == ["0", "1", "2"]
    pairs = [(0, 1), (0, 2), (1, 2)]
    assert links(result) == {(f"replica {one}", f"replica {other}"): ("Gloo", "correct") for one, other in pairs}
    assert SUCCESS in result.stdout
    assert not list(tmp_path.iterdir())


def test_the_table_has_each_link_to_a_server(command):
    result = command("doctor", CPU, *SERVER, "strategy.servers=2")
    pairs = [("server 0", "server 1"), *((f"worker {w}", f"server {s}") for w in range(2) for s in range(2))]
    assert links(result) == dict.fromkeys(pairs, ("TCP", "correct"))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the default is then the GPUs")
def test_without_a_layout_two_processes_are_examined(command):
    assert list(links(command("doctor"))) == [("replica 0", "replica 1")]


def test_one_process_is_not_said_to_have_sound_links(command):
    result = command("doctor", CPU, "strategy=single")
    assert "no links to check" in result.stdout
    assert SUCCESS not in result.stdout


@pytest.mark.slow
def test_other_data_fails_the_examination(command):
    result = command("doctor", CPU, *ddp(2), *part("data", rows, odd_rank=1), *part("model", Line), code=1)
    assert "has different data from replica 0" in result.stderr
    assert SUCCESS not in result.stdout


@pytest.mark.parametrize(
    ("layout", "pair"),
    [
        pytest.param(ddp(2), ("replica 0", "replica 1"), id="ddp"),
        pytest.param(SERVER, ("server 0", "worker 1"), id="server"),
    ],
)
@pytest.mark.slow
def test_a_link_that_returns_zeros_stops_a_run_before_training(launch, tmp_path, layout, pair):
    result = launch(*layout, env=zeroing_link(tmp_path, 1, ANY_PAYLOAD)).wait(code=1)
    assert re.findall(ZEROS, result.stderr) == [pair]
    assert "cluster.interface" in result.stderr
    assert "NCCL" not in result.stderr
    assert not (result.folder / "weights.pt").exists()


@pytest.mark.parametrize("least_bytes", [ANY_PAYLOAD, pytest.param(BULK_ALONE, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_doctor_names_the_replicas_whose_link_returns_zeros(launch, tmp_path, least_bytes):
    result = launch("doctor", CPU, *ddp(3), plain=True, env=zeroing_link(tmp_path, 2, least_bytes)).wait(code=1)
    assert sorted(re.findall(ZEROS, result.stderr)) == [("replica 0", "replica 2"), ("replica 1", "replica 2")]
    assert [verdict for _, verdict in links(result).values()] == ["correct", "WRONG", "WRONG"]
    assert SUCCESS not in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("least_bytes", [ANY_PAYLOAD, BULK_ALONE])
def test_the_doctor_names_the_direction_of_each_faulty_link_to_a_server(launch, tmp_path, least_bytes):
    # Both worker 1 and server 1 have the rank 1.
    faulty = zeroing_link(tmp_path, 1, least_bytes)
    result = launch("doctor", CPU, *SERVER, "strategy.servers=2", plain=True, env=faulty).wait(code=1)
    assert set(re.findall(ZEROS, result.stderr)) == {
        *((source, "server 1") for source in ("server 0", "worker 0", "worker 1")),
        *((source, "worker 1") for source in ("server 0", "server 1")),
    }
    assert [verdict for _, verdict in links(result).values()] == ["WRONG", "correct", "WRONG", "WRONG", "WRONG"]


def test_a_fault_between_gpus_says_what_to_try(train):
    result = train(*part("data", rows), *part("model", GpuFault), code=1)
    assert re.findall(ZEROS, result.stderr) == [("replica 0", "replica 1")]
    assert all(advice in result.stderr for advice in ("NCCL_P2P_DISABLE=1", "IOMMU", "ACS"))


@pytest.mark.gpu
def test_gpus_are_examined_over_nccl(command):
    result = command("doctor", *ddp(1, devices=2), "strategy.backend=nccl")
    assert links(result) == {("replica 0", "replica 1"): ("NCCL", "correct")}
    assert f"cuda:{min(1, gpu_count() - 1)}" in result.stdout
