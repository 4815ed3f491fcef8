"""Runs and sweeps on a real Slurm. Each must give the fingerprint of one local process."""

import re
import sys

import pytest

from tests.support.resume_parts import contents
from tests.support.runs import REPOSITORY, Result, records, wait_until
from tests.support.stand_ins import slurm as support
from tests.support.stand_ins.slurm import runner

pytestmark = pytest.mark.slow

STEPS = 12
RECIPE = f"""\
# @package _global_
defaults:
  - override /logger: none
batch: {{size: 32, slices: 4}}
trainer: {{accelerator: cpu, max_steps: {STEPS}, log_every_n_steps: 1, timeout: 150}}
"""
EXPERIMENT = ["experiment=mine", "model=braked"]
SUBMIT = ["-m", "hydra/launcher=submitit_slurm", "hydra.sweep.dir=sweep", *EXPERIMENT]


@pytest.fixture(scope="module")
def daemons():
    with support.started() as slurm:
        yield slurm


@pytest.fixture
def slurm(daemons, tmp_path, monkeypatch):
    """Slurm, and a working folder with the user's own conf/."""
    for name, text in {
        "experiment/mine": RECIPE,
        "model/braked": "_target_: tests.support.user_code.braked.Braked\n",
    }.items():
        (path := tmp_path / "conf" / f"{name}.yaml").parent.mkdir(parents=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BRAKE", str(tmp_path / "brake"))
    monkeypatch.setenv("TASK", "any")
    yield daemons
    daemons.clear()


@pytest.fixture
def fingerprint(slurm, train):
    return train(*EXPERIMENT).fingerprint


def stored(folder):
    return Result(0, "", "", folder)


def only_run(root):
    (folder,) = (root / "outputs").iterdir()
    return stored(folder)


def wait_for_step(root, pattern, step):
    wait_until(lambda: any(record["step"] >= step for folder in root.glob(pattern) for record in records(folder)))


def assert_resumed(run, fingerprint, times):
    assert run.fingerprint == fingerprint
    assert len(run.summary["resumes"]) == times
    assert [record["step"] for record in run.records if "train/loss" in record] == list(range(1, STEPS + 1))


@pytest.mark.parametrize(
    ("options", "overrides", "layout"),
    [
        ("-N2 -n4", "strategy=ddp", (2, 2)),
        ("-w n2 : -w n1", "strategy=parameter_server", (2, 1)),
        ("-N1 -n2", "strategy=parameter_server", (1, 2)),
        ("-n1", "strategy=ddp trainer.devices=2", (1, 2)),
    ],
    ids=[
        "ddp, task per device",
        "server, task 0 on the last node",
        "server, task per device",
        "one task, two devices",
    ],
)
def test_srun_gives_the_fingerprint_of_one_device(slurm, fingerprint, tmp_path, options, overrides, layout):
    slurm.call("srun", *options.split(), *runner(*EXPERIMENT, *overrides.split()))
    run = only_run(tmp_path)
    assert run.fingerprint == fingerprint
    assert (run.config["trainer"]["nodes"], run.config["trainer"]["devices"]) == layout
    assert run.summary["replicas"] == layout[0] * layout[1]


def test_the_task_that_has_the_terminal_is_one_of_the_step(slurm, tmp_path):
    code = "import os; from runner.plugins.clusters.slurm import read; found = read(os.environ, {}); "
    code += "open(f'{found and found.index} of {found and len(found.tasks)}', 'w')"
    on_a_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    slurm.call(*on_a_terminal, "srun", "--pty", "-n2", sys.executable, "-c", code)
    assert {path.name for path in tmp_path.glob("* of *")} == {"0 of 2", "1 of 2"}


def test_a_conflict_shows_both_numbers(slurm, tmp_path):
    refused = slurm.call("srun", "-N2", *runner(*EXPERIMENT, "strategy=ddp", "trainer.nodes=3"), code=2)
    assert "trainer.nodes=3 is set, and Slurm job" in refused.stderr
    assert "gives 2" in refused.stderr
    assert not (tmp_path / "outputs").exists()


def test_a_batch_script_without_srun_waits_for_nobody(slurm, fingerprint, tmp_path):
    job = slurm.sbatch(tmp_path, ["-N3", "-n3"], *runner(*EXPERIMENT, "strategy=ddp", "trainer.devices=2"))
    assert slurm.wait(job) == "COMPLETED", (tmp_path / "job.out").read_text()
    assert "start it with srun" in (tmp_path / "job.out").read_text()
    assert only_run(tmp_path).fingerprint == fingerprint


@pytest.mark.parametrize("stop", ["scontrol requeue", "scancel --signal=USR1"], ids=["by Slurm", "by itself"])
def test_a_requeued_job_with_a_task_per_node_resumes_in_its_folder(slurm, fingerprint, tmp_path, stop):
    (tmp_path / "brake").mkdir()
    job = slurm.sbatch(tmp_path, ["-N3", "--requeue"], "srun", *runner(*EXPERIMENT, "strategy=ddp"))
    wait_for_step(tmp_path, "outputs/*", 2)
    slurm.call(*stop.split(), job)
    slurm.release(job)
    (tmp_path / "brake").rename(tmp_path / "released")
    stopped = only_run(tmp_path).summary
    assert stopped["status"] == "interrupted", (tmp_path / "job.out").read_text()
    assert slurm.wait(job) == "COMPLETED", (tmp_path / "job.out").read_text()
    assert f"Resuming from step {stopped['steps']}." in (tmp_path / "job.out").read_text()
    run = only_run(tmp_path)
    assert run.folder.name.startswith(f"slurm-{job}-")
    assert run.summary["replicas"] == 3
    assert_resumed(run, fingerprint, times=1)


def test_a_submitted_sweep_asks_for_each_jobs_nodes(slurm, fingerprint, tmp_path):
    swept = slurm.call(*runner(*SUBMIT, "strategy=ddp", "trainer.nodes=1,3"))
    for number, nodes in enumerate((1, 3)):
        run = stored(tmp_path / "sweep" / str(number))
        assert (run.fingerprint, run.summary["replicas"]) == (fingerprint, nodes)
        assert slurm.queue("%D", "-tall", f"-j{run.summary['cluster_job'].removeprefix('slurm-')}") == [str(nodes)]
        assert re.search(rf"{number} +trainer.nodes={nodes} +finished .* {fingerprint}", swept.stdout)
    assert swept.stderr == ""
    before = [contents(tmp_path / "sweep" / number) for number in "01"]
    slurm.call(*runner(*SUBMIT, "strategy=ddp", "trainer.nodes=2,1,3"))
    assert [contents(tmp_path / "sweep" / number) for number in "01"] == before
    assert stored(tmp_path / "sweep/2").summary["replicas"] == 2


def test_more_jobs_than_an_array_holds_go_in_several(slurm, tmp_path):
    slurm.call(*runner(*SUBMIT, "seed=0,1,2,3", "scaling=linear", "trainer.nodes=2"))  # MaxArraySize is 3.
    runs = [stored(tmp_path / "sweep" / str(number)) for number in range(4)]
    # strategy=single is given one node, and keeps the factor of two.
    assert [(run.config["seed"], run.summary["global_batch"]) for run in runs] == [(seed, 64) for seed in range(4)]


def test_a_submitted_job_resumes_after_a_requeue_and_after_its_time_limit(slurm, fingerprint, launch, tmp_path):
    (tmp_path / "brake").mkdir()
    arguments = [*SUBMIT, "strategy=ddp", "trainer.nodes=2", "hydra.launcher.max_num_timeout=1"]
    sweep, run = launch(*arguments, plain=True, prefix=slurm.prefix), stored(tmp_path / "sweep" / "0")
    step = 0
    # USR2 is the warning that submitit asks Slurm to send before the time limit.
    for stop in (["scontrol", "requeue"], ["scancel", "--signal=USR2"]):
        wait_for_step(tmp_path, "sweep/0", step + 1)
        (job,) = slurm.queue("%i")
        slurm.call(*stop, job)
        slurm.release(job)
        assert run.summary["status"] == "interrupted", run.summary
        step = run.summary["steps"]
    (tmp_path / "brake").rename(tmp_path / "released")
    sweep.wait()
    assert_resumed(run, fingerprint, times=2)


def test_a_cancelled_and_a_failed_job_fail_the_sweep_and_spare_the_rest(slurm, fingerprint, launch, tmp_path):
    (tmp_path / "conf/model/broken.yaml").write_text(
        "_target_: tests.support.user_code.faulty.faults.Faulty\nfault: raises\n"
    )
    blocker = slurm.sbatch(tmp_path, ["-N3", "--exclusive"], "sleep", "600")
    # strategy=single has one replica whatever trainer.nodes is, so these are one array of one-node jobs.
    sweep = launch(*SUBMIT[:-1], "model=mlp,broken,braked", "trainer.nodes=2", plain=True, prefix=slurm.prefix)
    wait_until(lambda: len(slurm.queue("%i")) == 4 or sweep.process.poll() is not None)
    first = [job for job in slurm.queue("%i") if job.endswith("_0")]
    assert first, sweep.output
    slurm.call("scancel", *first, blocker)
    swept = sweep.wait(code=1)
    assert "Job 0 failed" in swept.output
    assert "CANCELLED" in swept.output
    assert "Job 1 failed" in swept.output
    assert "a planted fault" in swept.output
    assert re.search(rf"\n2 .* finished .* {fingerprint}", swept.output)


def test_a_submitted_script_gives_the_fingerprint_of_a_local_one(slurm, launch, command, tmp_path):
    script = ["logger=none", "--", REPOSITORY / "tests/support/scripts/two_fits.py"]
    command("hydra.run.dir=local", *script)
    (tmp_path / "result.pt").unlink()

    launch(*SUBMIT[:3], "strategy=ddp", "trainer.nodes=2", *script, plain=True, prefix=slurm.prefix).wait()

    for fit in (".", "fit-2"):
        assert stored(tmp_path / "sweep/0" / fit).fingerprint == stored(tmp_path / "local" / fit).fingerprint
