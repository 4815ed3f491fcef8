import re
from pathlib import Path

import pytest

PARTS = "tests.support.user_code.faulty.verify_parts"
slow = pytest.mark.slow


@pytest.fixture
def verify(command):
    return lambda *arguments, code=0: command("verify", "trainer.accelerator=cpu", *arguments, code=code).output


def model(name):
    return f"model._target_={PARTS}.{name}"


def reference(output):
    return re.search(r"trained +(\w+)", output)[1]


@pytest.mark.slow
def test_a_sound_cnn_agrees_and_leaves_nothing_behind(verify, tmp_path):
    output = verify("model=cnn", "model.batch_norm=true", "model.dropout=0.2", "batch.size=96", "--steps", "2")
    assert output.count(f"agrees   {reference(output)}") == 3
    assert "DDP, 3 replicas" in output and "parameter server, 3 workers" in output
    assert list(tmp_path.iterdir()) == []


def test_state_outside_buffers_is_named(verify):
    output = verify(
        model("CountsCalls"), "batch.slicing=step", "strategy=ddp", "trainer.nodes=2", "--steps", "2", code=1
    )
    assert "[DDP, 2 replicas] The layouts differ in the forward pass or gradients" in output
    # The second of two replicas begins with the fifth of eight slices.
    assert "step 1, slice 4, on replica 1: the loss. The gradient of layer.weight follows." in output
    assert "a step changes and reads model.calls" in output and "keep it in a buffer" in output


def test_a_cache_that_no_audit_can_see_is_found_by_a_fresh_process(verify, train):
    # The probe of batch.slicing=auto would fill the cache alike in every process.
    experiment = [model("CachesItsFirstRows"), "batch.slicing=step"]
    assert train(*experiment, "trainer.max_steps=2").summary["exact"]
    output = verify(*experiment, "strategy=ddp", "trainer.nodes=2", "--steps", "2", code=1)
    assert "step 1, slice 4, on replica 1: the loss." in output and "such as a cache" in output


@pytest.mark.parametrize(
    "data",
    [
        [f"data._target_={PARTS}.built_from", "+data.source=pid"],
        pytest.param([f"data._target_={PARTS}.fetched_by_pid"], marks=slow),
    ],
)
def test_data_seeded_by_the_process_id(verify, data):
    output = verify(*data, code=1)
    assert "Two runs of one layout differ in the data" in output
    assert "the train split" in output and "step 1, slice 0, on replica 0: the input." in output
    assert "process id" in output


@slow
@pytest.mark.parametrize(
    ("overrides", "kind", "place"),
    [
        ([model("ReadsRank")], "the forward pass or gradients", "step 1, slice 4, on replica 1: the loss"),
        ([model("ScalesGradientByRank")], "the forward pass or gradients", "replica 1: the gradient of layer.bias."),
        # The engine's own checks end these three.
        ([model("StartsFromRank")], "the starting weights", "before step 1, on replica 1: the tensor layer.bias."),
        ([f"data._target_={PARTS}.built_from", "+data.source=rank"], "the data", "on replica 1: the train split"),
        (
            [model("Sound"), f"callbacks.nudge._target_={PARTS}.Nudges"],
            "the update",
            "after step 2, on replica 1: the tensor layer.bias.",
        ),
    ],
    ids=["environment", "gradient", "start", "data", "callback"],
)
def test_a_part_that_reads_its_rank(verify, overrides, kind, place):
    output = verify(*overrides, "strategy=ddp", "trainer.nodes=2", "--steps", "2", code=1)
    assert f"[DDP, 2 replicas] The layouts differ in {kind}." in output
    assert place in output and "reads its rank" in output
    assert "Two runs" not in output and "Error" not in output and "Traceback" not in output


@slow
@pytest.mark.parametrize("slicing", ["step", "networks"])
def test_a_model_that_asks_torch_for_its_rank_finds_one_device(verify, slicing):
    assert "All layouts agree" in verify(model("AsksTorchForRank"), f"batch.slicing={slicing}", "--steps", "2")


@slow
def test_a_model_that_does_not_repeat_itself(verify):
    output = verify(model("Unrepeatable"), code=1)
    assert "Two runs of one layout differ in the forward pass or gradients" in output
    assert "step 3, slice 0, on replica 0: the loss" in output


@slow
def test_a_failure_on_one_layout_is_no_agreement(verify):
    output = verify(model("FailsOnOtherRanks"), "--steps", "1", code=1)
    assert "[DDP, 3 replicas] The run failed" in output and "only the first rank has the table" in output


@slow
def test_the_remedy_for_state_works_on_no_more_replicas_than_slices(verify):
    assert "DDP, 2 replicas" in verify(model("CountsInABuffer"), "batch.slices=2")


@slow
def test_scaling_sharding_and_the_horizon_are_those_of_the_full_run(verify, train):
    experiment = ["scaling=linear", "sharding=off", "scheduler=cosine"]
    output = verify(*experiment, "strategy=ddp", "trainer.nodes=3", "trainer.max_steps=7", "--steps", "3")
    assert "192 rows in 24 slices" in output
    replay = train(*experiment, "scaling.factor=3", "++scheduler.total_steps=7", "trainer.max_steps=3")
    assert reference(output) == replay.fingerprint


@slow
@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        (["strategy=ddp", "parity=fast"], "verifies it as parity=exact"),
        (["strategy=parameter_server", "strategy.mode=async", "strategy.servers=2"], "as strategy.mode=sync"),
    ],
)
def test_modes_without_a_promise_are_verified_as_exact(verify, overrides, note):
    assert note in verify(*overrides, "trainer.nodes=2", "--steps", "2")


@slow
def test_a_checkpoint_callback_keeps_out_of_its_folder(verify):
    saver = "callbacks.saver={_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:kept,every_n_train_steps:1}"
    verify(saver, "batch.slices=1", "--steps", "1")
    assert not Path("kept").exists()


@slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--steps", "0"], "--steps 0"),
        (["trainer.max_steps=0"], "max_steps=0"),
        (["batch.sise=3"], "batch.size"),
        ([model("Absent")], "cannot be imported"),
    ],
)
def test_a_wrong_config_exits_with_2(verify, arguments, named):
    assert named in verify(*arguments, code=2)
