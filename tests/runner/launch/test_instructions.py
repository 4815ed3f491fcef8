"""A run keeps its vector instructions. A lesser host is this one, with its libraries held one level lower."""

import pytest
import torch

from runner.records.checks.facts import differences_in_arithmetic
from runner.runtime import instructions
from runner.runtime.instructions import LEVELS, TORCH
from tests.support.stand_ins.clusters import free_addresses

LOWER = {"AVX512": "avx2", "AVX2": "default"}.get(torch.backends.cpu.get_cpu_capability())
CNN = ["model=cnn", "batch.slices=4", "optimizer=adam", "trainer.max_steps=6"]

pytestmark = pytest.mark.skipif(not (LOWER and instructions.own({})), reason="needs x86 Linux with AVX2")


def env_set(variables):
    return [f"+hydra.job.env_set.{name}='{value}'" for name, value in variables.items()]


@pytest.mark.slow
def test_a_plain_rerun_and_a_plain_resume_keep_a_lower_level(train, command, tmp_path):
    native, lower = train(*CNN), train(*CNN, *env_set({TORCH: LOWER}))
    assert lower.fingerprint != native.fingerprint
    assert "Reproduced" in command("rerun", lower.folder, f"hydra.run.dir={tmp_path / 'again'}").stdout
    half = train(*CNN[:-1], "trainer.max_steps=3", *env_set({TORCH: LOWER}))
    command(f"resume={half.folder}", CNN[-1])
    assert (half.fingerprint, half.summary["exact"]) == (lower.fingerprint, True)
    command(f"resume={native.folder}", "trainer.max_steps=7", *env_set({TORCH: LOWER}))
    assert [LOWER in reason.lower() for reason in native.summary["inexact_because"]] == [True]


@pytest.mark.slow
def test_unlike_nodes_take_the_lower_level_and_the_first_ones_devices(train, launch, command, tmp_path):
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "127.0.0.1,127.0.0.2"}
    overrides = [*CNN, "strategy=ddp", f"cluster.port={free_addresses(1)[0].rpartition(':')[2]}"]

    def task(rank, gpus, level):
        slurm = {f"SLURM_{name}": str(value) for name, value in {**step, "PROCID": rank, "GPUS_ON_NODE": gpus}.items()}
        return launch(*overrides, env=slurm | level, folder=tmp_path / "run")

    first, second = task(0, 1, {}), task(1, 2, LEVELS[LOWER])
    run, _ = first.wait(), second.wait()
    assert "would have trainer.devices=2" in run.stderr
    assert (run.summary["replicas"], run.summary["exact"], run.summary.get("restarts")) == (2, True, None)
    assert run.fingerprint == train(*CNN, *env_set(LEVELS[LOWER])).fingerprint
    assert "Reproduced" in command("rerun", run.folder, f"hydra.run.dir={tmp_path / 'again'}").stdout


def test_a_host_is_never_taken_above_its_own_level():
    assert instructions.variables_for(LEVELS["avx512"], {}) == {}
    assert instructions.variables_for(LEVELS["avx2"], {TORCH: "default"}).get(TORCH) is None


def test_a_summary_gives_a_level_and_no_other_variable(monkeypatch):
    released = {"hardware": {"processor": "AMD EPYC (AVX2)"}}
    assert instructions.of_run(released) == LEVELS["avx2"]
    assert instructions.of_run({"hardware": {"instructions": {TORCH: "avx2", "PATH": "."}}}) == {TORCH: "avx2"}
    monkeypatch.setenv(TORCH, "avx2")
    assert instructions.of_run(released) == {}


def test_one_librarys_other_instructions_are_a_difference():
    def facts(level):
        return {"versions": {"lockstep": "1"}, "hardware": {"device": "cpu", "processor": "a", "instructions": level}}

    ((_, theirs, ours),) = differences_in_arithmetic(facts({TORCH: "avx2"}), facts(LEVELS["avx2"]))
    assert (theirs, ours) == ("avx2", f"{TORCH}=avx2")
