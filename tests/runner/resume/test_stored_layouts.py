"""What a cluster makes of a stored run. Nothing here starts a process or opens a connection."""

import shutil

import pytest
import yaml

from runner.config.batching import Batching
from runner.config.composition.compose import Composer
from runner.config.identity import with_own_places
from runner.errors import InputError
from runner.launch.cluster.agent import with_replicas
from runner.launch.cluster.hosts import task_members
from runner.resume.stored import resumed_job
from tests.support.runs import REPOSITORY
from tests.support.stand_ins.clusters import tf_config

WORKERS = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
SSH = ["cluster=ssh", "cluster.hosts=[a,b]", "cluster.command=['false']"]


def resumed(*overrides):
    return resumed_job(Composer(), "stored", overrides)[1]


def store(*layout):
    """Leaves a run that last had this layout."""
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", "stored")
    config = resumed("strategy=ddp", *layout).config
    with open(f"{folder}/config.yaml", "w") as file:
        yaml.safe_dump(config, file)


def ranks_by_task(job):
    batching = Batching.of(job.config)
    ranks = [[member.rank for member in members] for members in task_members(batching, job.placement)]
    assert sum(map(len, ranks)) == batching.replicas
    return ranks


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("layout", "environment", "ranks"),
    [
        ([*SSH, "trainer.devices=2"], {}, [[0, 1], [2, 3]]),
        (["trainer.nodes=3"], {"SLURM_JOB_ID": "7"}, [[0, 1, 2]]),
        (["trainer.nodes=3", "trainer.devices=2"], {"TF_CONFIG": tf_config(WORKERS, "worker")}, [[0, 1], [2, 3]]),
    ],
    ids=["ssh", "a batch script", "TF_CONFIG"],
)
def test_some_task_starts_each_replica_of_a_resumed_run(monkeypatch, layout, environment, ranks):
    store(*layout)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    assert ranks_by_task(resumed()) == ranks


def test_a_later_task_on_the_same_host_takes_the_gpus_after_the_firsts(monkeypatch):
    store("trainer.nodes=2", "trainer.devices=2")
    monkeypatch.setenv("TF_CONFIG", tf_config(WORKERS, "worker", 0))
    first = resumed().placement
    monkeypatch.setenv("TF_CONFIG", tf_config(WORKERS, "worker", 1))

    later = with_replicas(resumed().placement, first.replicas)
    assert (first.first_device, later.first_device, later.replicas_on_host) == (0, 2, 4)


def test_a_run_over_ssh_is_resumed_on_other_hosts():
    store(*SSH)

    assert resumed("cluster.hosts=[c,d,e]").placement.tasks == ["host c", "host d", "host e"]


def test_a_later_task_reads_its_own_data_settings_as_overrides(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config(WORKERS, "worker", 1))
    monkeypatch.setenv("DISK", "/disk")

    job = resumed(
        *["data.path='my rows.csv'", "data.val_path=${oc.env:DISK}/val.csv", "data.test_path=null"],
        *["data.header=false", "data.skip_lines=2", "data.charset=1252"],
    )

    composer = Composer()
    table = composer.job(composer.compose(["cluster=local", "data=table", "data.path=a.csv", "data.target=y"])).config
    assert with_own_places(table, job.config)["data"] == table["data"] | {
        "path": "my rows.csv",
        "val_path": "/disk/val.csv",
        "test_path": None,
        "header": False,
        "skip_lines": 2,
        "charset": "1252",
    }


def test_a_later_task_refuses_a_misspelt_cluster_setting(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config(WORKERS, "worker", 1))

    with pytest.raises(InputError, match=r"Did you mean cluster\.port\?"):
        resumed("cluster.prot=4000")
