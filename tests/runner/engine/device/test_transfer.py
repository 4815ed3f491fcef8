"""What a steady step launches, copies and waits for. The simulated device counts all three."""

import json
from collections import Counter

import pytest

from tests.support import pretrained
from tests.support.devices import GPU
from tests.support.layouts import fsdp
from tests.support.runs import ddp
from tests.support.user_code import gpu_parts, graph_parts
from tests.support.user_code.parts import own

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

EAGER = "trainer.graphs=false"
CLIPPED = ["trainer.gradient_clip_val=0.1", "optimizer=adamw"]


@pytest.fixture
def seventh_step(train, simulated_device, tmp_path):
    """One process's counts in step 7 of 8, which has no capture, audit or validation in it."""
    if not simulated_device:
        pytest.skip("only the simulated device counts")
    log = tmp_path / "counts.jsonl"

    def seventh_step(*overrides):
        log.write_text("")
        train(
            GPU,
            "batch.size=16",
            "batch.slices=8",
            "trainer.max_steps=8",
            f"+hydra.job.env_set.SIMULATED_CUDA_LOG={log}",
            *overrides,
        )
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        return [Counter(line) for line in lines if line["pid"] == lines[0]["pid"]][-2]

    return seventh_step


def waits(step):
    return {name: count for name, count in step.items() if name.startswith("sync ")}


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=cnn", "model.batch_norm=true", *CLIPPED],
        ["model=cnn", "model.batch_norm=true", *CLIPPED, EAGER],
        ["model=cnn", "model.batch_norm=true", *CLIPPED, *ddp(1, 2)],
        ["model=cnn", "model.batch_norm=true", *CLIPPED, *ddp(3), EAGER],
        [*CLIPPED, *ddp(2), "strategy.min_replicas=1"],
        [*CLIPPED, "callbacks=early_stopping", "trainer.precision=bf16-mixed"],
        ["task.class_weights=[1,2,1,2,1,2,1,2,1,2]", "trainer.precision=16-mixed"],
    ],
    ids=" ".join,
)
def test_a_step_waits_once(seventh_step, overrides):
    step = seventh_step(*overrides)
    assert step["syncs"] == 1, waits(step)


@pytest.mark.parametrize(("slicing", "syncs", "replays"), [("step", 2, 4), ("networks", 1, 8)])
def test_the_waits_of_a_lightning_step_with_logs_metrics_and_lists(seventh_step, slicing, syncs, replays):
    """Under `step`, the logged metric's value on the whole batch is computed after the first wait, and then read."""
    sliced = ["batch.slices=4", f"batch.slicing={slicing}"]
    step = seventh_step(own("model", graph_parts.Module), own("data", graph_parts.rows), *sliced)
    assert (step["syncs"], step["replays"]) == (syncs, replays), waits(step)


@pytest.mark.parametrize("graphs", ["auto", "false"])
def test_the_weights_are_cast_once_for_a_step(seventh_step, graphs):
    def copies(hidden):
        step = seventh_step(f"model.hidden={hidden}", "trainer.precision=bf16-mixed", f"trainer.graphs={graphs}")
        return step["ops"] + step["replayed_ops"]

    def plain(hidden):
        step = seventh_step(f"model.hidden={hidden}", f"trainer.graphs={graphs}")
        return step["ops"] + step["replayed_ops"]

    # All that autocast adds for a further layer is the cast of its two gradients, in each of 8 slices.
    assert copies([8, 8]) - copies([8]) == plain([8, 8]) - plain([8]) + 2 * 8


@pytest.mark.parametrize("graphs", ["auto", "false"])
def test_constant_buffers_are_not_copied(seventh_step, graphs):
    settings = ["batch.slicing=step", f"trainer.graphs={graphs}"]
    step = seventh_step(own("model", gpu_parts.WithTables), own("data", graph_parts.rows), *settings)
    tables = 8 * 512 * 512 * 4
    assert (tables < step["peak_bytes"] < 1.1 * tables, step["syncs"]) == (True, 1), step["peak_bytes"]


def language_model(tmp_path, layers=2):
    folder = pretrained.tiny_gpt2(tmp_path / f"gpt-{layers}", layers=layers)
    return [
        "model=huggingface",
        f"model.name={folder}",
        own("data", pretrained.windows, rows=160),
        "task=language_model",
    ]


def test_the_waits_of_fsdp_do_not_grow_with_the_blocks(seventh_step, tmp_path):
    few, many = (seventh_step(*language_model(tmp_path, layers), *fsdp(2), "batch.slices=2") for layers in (2, 6))
    assert many["syncs"] == few["syncs"] <= 2, waits(many)


def test_a_checkpoint_of_an_adapter_copies_none_of_its_base(seventh_step, tmp_path):
    adapted = [*language_model(tmp_path), "model.lora.r=1", "batch.slices=1", "trainer.checkpoint_every_n_steps=6"]
    base = (tmp_path / "gpt-2" / "model.safetensors").stat().st_size
    assert seventh_step(*adapted)["bytes_to_host"] < base / 4
