import json
import re
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu.jobs import JOBS, PARTS, short, tiny
from benchmarks.gpu.timing import step_time, validation_time
from benchmarks.peers import models
from tests.support import simulated_cuda
from tests.support.runs import REPOSITORY


@pytest.mark.parametrize(
    ("name", "changes", "published"),
    [
        ("resnet18", {"small_images": False, "classes": 1000}, 11_689_512),  # torchvision's
        ("resnet18", {}, 11_173_962),  # Its usual form for CIFAR-10
        ("resnet50", {}, 25_557_032),  # torchvision's
        ("gpt2", {"classes": 50257}, 124_439_808),  # OpenAI's, whose vocabulary is not padded
    ],
)
def test_a_model_has_its_published_size(name, changes, published):
    job = JOBS[name]
    with torch.device("meta"):
        model = getattr(models, job.model)(**{"classes": job.classes, **job.sizes, **changes})

    assert sum(parameter.numel() for parameter in model.parameters()) == published


def lines(steps, seconds_of):
    return [
        {"step": step, "train/loss": 1, "seconds": sum(map(seconds_of, range(1, step + 1)))}
        for step in range(1, steps + 1)
    ]


def test_a_step_time_leaves_out_the_warm_up_and_the_last_step_and_nothing_else():
    costs = {1: 50, 4: 50, 5: 11, 15: 50}  # 4 steps warm up, and 10 are timed.

    assert step_time(tiny("gpt2"), lines(15, lambda step: costs.get(step, 1)))["value"] == 2


def test_a_validation_time_leaves_out_the_training_and_keeps_what_it_costs_the_next_step():
    costs = {0: 3 + 20, 1: 3 + 2}

    assert validation_time(lines(36, lambda step: costs.get(step % 5, 3) + 50 * (step <= 10)))["parts"] == [22] * 5


@pytest.mark.parametrize("job", [*JOBS.values(), *map(tiny, JOBS), *map(short, JOBS)], ids=lambda job: job.title)
def test_the_timed_steps_begin_and_end_on_logged_ones(job):
    assert job.warm_up_steps % job.log_every == job.timed_steps % (PARTS * job.log_every) == 0


@pytest.mark.slow
def test_we_and_lightning_train_the_same_tiny_job_after_another_has_failed(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu.timing", "--tiny", "--json", tmp_path / "results.json"]
    command += ["--jobs", "mnist_cnn", "gpt2", "--measures", "exact", "memory", "evaluation"]
    command += ["--set", "trainer.accelerator=cpu", "trainer.precision=32", "batch.shuffle=false"]
    command += ["++model.dropout=0"]  # The CNN has no such argument.
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=500, check=False)

    assert done.returncode == 1, done.stdout + done.stderr
    results = {(one["job"], one["measure"]): one for one in json.loads(command[5].read_text())["results"]}
    assert "model.dropout is not an argument" in results["mnist_cnn", "exact"]["error"]
    for measure in ("exact", "memory", "evaluation"):
        result = results["gpt2", measure]
        assert result["status"] == ("met" if result["ratio"] <= result["largest_ratio"] else "missed")
        assert f"| {result['ratio']:.3f} |" in done.stdout
    ours, peer = (results["gpt2", "exact"][side] for side in ("ours", "peer"))
    # In float32 the two differ only in the order of sums.
    assert ours["loss"] == pytest.approx(peer["loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(simulated_cuda.has_a_real_gpu(), reason="needs the simulated device")
def test_a_default_step_launches_no_more_than_lightnings_and_waits_once_at_most():
    command = [sys.executable, "-m", "benchmarks.gpu.launches", "--details"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=500, check=False)

    rows = re.findall(r"^\| .+? \| (\d+), \d+ \| (\d+), (\d+) \|", re.sub(r",(?=\d)", "", done.stdout), re.MULTILINE)
    assert len(rows) == 4, done.stdout + done.stderr
    for lightning, ours, waits in rows:
        assert 0 < int(ours) <= int(lightning) and int(waits) <= 1, done.stdout
    assert done.returncode == 0
