"""Local replicas that die at every kind of moment. The oracle is the same experiment on one device."""

import pytest
import torch

from tests.support.runs import ddp
from tests.support.user_code.faulty import elastic_parts

pytestmark = pytest.mark.slow

STEPS = 24
EXPERIMENT = [
    f"model._target_={elastic_parts.__name__}.Mortal",
    *["optimizer=adam", "scheduler=cosine", "batch.size=128", "batch.slices=8", f"trainer.max_steps={STEPS}"],
    *["trainer.log_every_n_steps=1", "trainer.validate_every_n_steps=4", "trainer.checkpoint_every_n_steps=5"],
]
HOOKS = [
    f"+callbacks.talkative._target_={elastic_parts.__name__}.Talkative",
    "+callbacks.average._target_=pytorch_lightning.callbacks.EMAWeightAveraging",
    "+callbacks.saving._target_=pytorch_lightning.callbacks.ModelCheckpoint",
]


@pytest.fixture
def mortal(train, zygote, tmp_path, monkeypatch):
    def run(deaths, *overrides, code=0, hold=10**9):
        (markers := tmp_path / "markers").mkdir()
        for name, value in {"DEATHS": deaths, "MARKERS": markers, "HOLD": hold}.items():
            monkeypatch.setenv(name, str(value))
        with zygote.following():
            result = train(*EXPERIMENT, *overrides, code=code)
        monkeypatch.delenv("DEATHS")
        assert sorted(path.name for path in markers.iterdir()) == sorted(deaths.split()), result.output
        return result

    return run


def assert_unbroken(run, single):
    def history(result):
        return [
            [line.get(key) for key in ("step", "samples", "lr", "train/loss", "val/loss")] for line in result.records
        ]

    def best(result):
        return torch.load(result.folder / "checkpoints" / "best.ckpt", weights_only=True)["state_dict"]

    assert [line["step"] for line in run.records] == list(range(1, STEPS + 1))
    assert history(run) == history(single)
    assert (run.fingerprint, run.metrics, run.summary["best"]) == (
        single.fingerprint,
        single.metrics,
        single.summary["best"],
    )
    torch.testing.assert_close(run.weights, single.weights, rtol=0, atol=0)
    torch.testing.assert_close(best(run), best(single), rtol=0, atol=0)
    assert sorted(path.name for path in run.folder.glob("checkpoints/*")) == sorted(
        path.name for path in single.folder.glob("checkpoints/*")
    )


def test_survivors_go_on_whenever_a_replica_dies(mortal, train):
    deaths = "7:2:slice 0:4:barrier 5:6:sum 6:6:regroup 1:8:validation 2:10:save 4:15:link 3:24:save"
    run = mortal(deaths, *ddp(8), "strategy.min_replicas=1")
    assert_unbroken(run, train(*EXPERIMENT))
    assert "Restarting" not in run.output
    assert [line["replicas"] for line in run.records[:3]] == [8, 7, 7]
    assert [change["replicas"] for change in run.summary["membership"]] == [7, 6, 5, 4, 3, 2, 1]
    assert run.summary["membership"][1]["change"] == "replica 0 left"
    assert "The replicas connect again." in run.stderr
    assert "replica 0 (on" in run.stderr
    assert "6 replicas left. The run goes on." in run.stderr


def test_replicas_that_are_started_again_get_the_state_from_a_peer(mortal, train):
    """The second leader dies as it hands the state over."""
    settings = [*ddp(3), "strategy.min_replicas=2", "trainer.max_restarts=3", "trainer.loader_workers=1"]
    run = mortal("0:2:barrier 1:3:handover 2:9:slice", *HOOKS, *settings, hold=2)
    single = train(*EXPERIMENT, *HOOKS)
    assert "Restarting" not in run.output
    assert (run.fingerprint, run.metrics) == (single.fingerprint, single.metrics)
    assert [line["train/loss"] for line in run.records] == [line["train/loss"] for line in single.records]
    assert run.records[-1]["replicas"] == 3
    assert run.summary["restarts"] == 3
    assert [path.name for path in run.folder.glob("checkpoints/epoch=*")] == [f"epoch=2-step={STEPS}.ckpt"]


def test_a_whole_step_loses_and_regains_a_replica(mortal, train):
    module = [f"model._target_={elastic_parts.__name__}.Meeting", "trainer.accumulate_grad_batches=2"]
    run = mortal("0:3:slice", *module, *ddp(2), "strategy.min_replicas=1", "trainer.max_restarts=1", hold=3)
    single = train(*EXPERIMENT, *module)
    assert [change["change"] for change in run.summary["membership"]] == ["replica 0 left", "replica 0 joined"]
    assert run.fingerprint == single.fingerprint
    accuracies = [[line.get("train/accuracy") for line in one.records] for one in (run, single)]
    assert any(accuracies[0])
    assert accuracies[0] == accuracies[1]


def test_a_manual_step_goes_on_from_its_middle(mortal, train):
    module = [f"model._target_={elastic_parts.__name__}.Meeting", "+model.is_manual=true"]
    run = mortal("1:7:slice", *module, *ddp(2), "strategy.min_replicas=1")
    assert "Restarting" not in run.output and run.summary["membership"][0]["change"] == "replica 1 left"
    assert run.fingerprint == train(*EXPERIMENT, *module).fingerprint


def test_below_the_least_a_run_saves_waits_and_stops(mortal, train, command):
    run = mortal("0:7:slice", *ddp(2), "strategy.min_replicas=2", "trainer.timeout=4", code=1)
    assert "trainer.timeout=4 s waiting for 1 more replica" in run.stderr
    assert "lower strategy.min_replicas=2" in run.stderr
    assert (run.summary["status"], run.summary["steps"]) == ("failed", 7)
    resumed = command(f"resume={run.folder}", "trainer.nodes=1", folder=run.folder)
    assert "Resuming from step 7" in resumed.stdout
    assert resumed.fingerprint == train(*EXPERIMENT).fingerprint


def test_a_strategy_that_cannot_regroup_restarts_at_the_size_that_is_left(mortal, train):
    run = mortal("0:7:slice 2:13:slice", "strategy=fsdp", "trainer.nodes=3", "strategy.min_replicas=1")
    assert run.fingerprint == train(*EXPERIMENT).fingerprint
    assert [line["step"] for line in run.records] == list(range(1, STEPS + 1))
    assert run.stderr.count("Restarting from the last checkpoint, with the remaining replicas") == 2
    assert [change["replicas"] for change in run.summary["membership"]] == [2, 1]
    assert {"replica/1/loss", "replica/2/loss"} < run.records[6].keys()


def test_more_replicas_than_the_run_has_are_refused(command):
    refused = command("plan", *ddp(2), "strategy.min_replicas=3", code=2)
    assert "strategy.min_replicas=3 is more than the run's 2 replicas" in refused.stderr
