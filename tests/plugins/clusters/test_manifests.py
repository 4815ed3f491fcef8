"""The example manifests, with the variables that Kubeflow's controllers derive from them."""

import pytest
import yaml

from tests.support.runs import REPOSITORY
from tests.support.stand_ins.clusters import LOOPBACK


def documents(name):
    return [one["spec"] for one in yaml.safe_load_all((REPOSITORY / "examples/kubernetes" / name).read_text())]


def pytorchjob():
    (job,) = documents("pytorchjob.yaml")
    master, worker = (job["pytorchReplicaSpecs"][role] for role in ("Master", "Worker"))
    pods, devices = master["replicas"] + worker["replicas"], int(job["nprocPerNode"])
    variables = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": 23456, "WORLD_SIZE": pods * devices, "RANK": 0}
    variables |= {"PET_NNODES": pods, "PET_NPROC_PER_NODE": devices}
    return worker["template"], master["template"]["spec"]["containers"][0]["command"], variables


def trainjob():
    runtime, job = documents("trainjob.yaml")
    variables = {"PET_MASTER_ADDR": LOOPBACK, "PET_MASTER_PORT": 29500, "PET_NODE_RANK": 0}
    variables |= {"PET_NNODES": job["trainer"]["numNodes"], "PET_NPROC_PER_NODE": job["trainer"]["numProcPerNode"]}
    (nodes,) = runtime["template"]["spec"]["replicatedJobs"]
    return nodes["template"]["spec"]["template"], job["trainer"]["command"], variables


@pytest.mark.parametrize("manifest", [pytorchjob, trainjob])
def test_a_manifests_command_is_a_job_of_three_replicas(manifest, command, monkeypatch):
    _, words, variables = manifest()
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert words[:3] == ["python", "-m", "runner"]
    assert words.pop().startswith("hydra.run.dir=s3://")
    assert "3 replicas" in command("plan", *words[3:]).stdout


@pytest.mark.parametrize("manifest", [pytorchjob, trainjob])
def test_a_pod_has_shared_memory_a_secret_no_shared_volume_and_no_sidecar(manifest):
    pod = manifest()[0]
    (container,) = pod["spec"]["containers"]
    volumes = {one["name"]: one for one in pod["spec"]["volumes"]}
    mounted = {one["mountPath"]: volumes[one["name"]] for one in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert all("emptyDir" in volume for volume in volumes.values())
    assert {one["name"]: one for one in container["env"]}["LOCKSTEP_CACHE"]["value"] in mounted
    assert "secretKeyRef" in {one["name"]: one for one in container["env"]}["LOCKSTEP_SECRET"]["valueFrom"]
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
