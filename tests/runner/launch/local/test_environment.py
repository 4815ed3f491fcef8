"""A job's variables hold in its processes, even those that a library reads as it is imported."""

import json
import os
import subprocess
import sys

import pytest

WITNESS = """
import json, os, sys, torch

def net(num_outputs):
    constants = sys.modules["huggingface_hub.constants"]  # The engine's imports have loaded it.
    seen = {"home": constants.HF_HOME, "hash": hash("a"), "plain": os.environ.get("PLAIN"), "imports": id(torch)}
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps(seen) + "\\n")
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(num_outputs))
"""
JOB = ["model._target_=witness.net", "trainer.max_steps=1"]
SET = "+hydra.job.env_set."


@pytest.fixture
def seen(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "witness.py").write_text(WITNESS)
    return lambda: [json.loads(line) for line in (tmp_path / "seen.jsonl").read_text().splitlines()]


def hash_with_seed(seed):
    command = [sys.executable, "-c", "print(hash('a'))"]
    return int(subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}))


@pytest.mark.slow
def test_variables_that_are_read_at_import_hold_for_their_own_job_alone(train, seen, tmp_path):
    train(*JOB)
    train(*JOB, f"{SET}HF_HOME={tmp_path}/hub")
    train(*JOB, f"{SET}PYTHONHASHSEED=5")
    train(*JOB)

    before, moved, seeded, after = seen()
    assert moved["home"] == f"{tmp_path}/hub" != before["home"] == seeded["home"] == after["home"]
    assert seeded["hash"] == hash_with_seed("5") != before["hash"] == after["hash"]


@pytest.mark.slow
def test_a_sweeps_simultaneous_jobs_each_have_their_own(launch, seen, tmp_path):
    sweep = ["-m", *JOB, "logger=none", "trainer.accelerator=cpu", "hydra.launcher.n_jobs=2", "seed=1,2"]
    launch(*sweep, f"{SET}HF_HOME='/hub-${{seed}}'", plain=True).wait()

    assert sorted(one["home"] for one in seen()) == ["/hub-1", "/hub-2"]


def test_other_variables_cost_no_new_imports(train, seen):
    train(*JOB)
    train(*JOB, f"{SET}PLAIN=yes", f"{SET}CUDA_VISIBLE_DEVICES=''", f"{SET}PYTEST_CURRENT_TEST=inherited")

    first, second = seen()
    assert second == first | {"plain": "yes"}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="numpy uses huge pages on Linux only")
def test_a_variable_that_numpy_reads_at_import_holds_for_each_job(launch, seen, tmp_path):
    asked = '__import__("numpy")._core.multiarray._get_madvise_hugepage()'
    (tmp_path / "witness.py").write_text(WITNESS.replace('os.environ.get("PLAIN")', asked))
    sweep = ["+pages=0,1", f"{SET}NUMPY_MADVISE_HUGEPAGE='${{pages}}'"]
    launch("-m", *JOB, *sweep, "logger=none", "trainer.accelerator=cpu", plain=True).wait()

    assert [one["plain"] for one in seen()] == [False, True]


SCIPY_WITNESS = """
import json, sys, torch

def net(num_outputs):
    was_imported = "scipy.signal" in sys.modules
    import scipy.signal
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([was_imported, scipy.signal.hamming(3).tolist()]) + "\\n")
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(num_outputs))
"""


@pytest.mark.slow
def test_scipy_signal_is_left_out_of_the_start_and_works_as_torchmetrics_leaves_it(launch, seen, tmp_path):
    (tmp_path / "witness.py").write_text(SCIPY_WITNESS)
    launch("-m", *JOB, "seed=0,1", "logger=none", "trainer.accelerator=cpu", plain=True).wait()

    assert (seen()[0][0], seen()[-1][0]) == (False, True)
    assert [window for _, window in seen()] == [pytest.approx([0.08, 1, 0.08])] * len(seen())


def test_a_library_that_uses_scipy_signal_as_it_is_imported_gets_the_real_one():
    script = """
from runner.internals.python import deferring_scipy_signal
with deferring_scipy_signal():
    import scipy.signal
    from scipy.signal import convolve
    import scipy.signal.windows
assert convolve is scipy.signal.convolve and scipy.signal.hamming is scipy.signal.windows.hamming
print(convolve([1, 2], [1, 1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "[1 3 2]\n"
