"""Synchronous parameter servers give the bits of one device, whatever happens to their workers."""

import json

import pytest
import torch

from tests.support.layouts import parameter_server
from tests.support.oracle import history, outcome
from tests.support.runs import is_alive, wait_until
from tests.support.user_code import parts
from tests.support.user_code.faulty.faults import Faulty, faulty
from tests.support.user_code.parts import own
from tests.support.user_code.server_parts import LosesServer, Meddler, Relieved, Struck

# The digits' 1,257 rows end an epoch with a short batch, at step 6.
EXPERIMENT = [
    *["batch.size=230", "batch.eval_rows=50", "trainer.max_steps=9", "trainer.log_every_n_steps=1"],
    *["optimizer=adam", "trainer.gradient_clip_val=0.1", "scheduler=cosine", "scheduler.warmup_steps=2"],
]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def remembered():
    return {}


@pytest.fixture
def single(train, remembered):
    """The outcome on one device of a model with BatchNorm and dropout."""
    if not remembered:
        remembered["outcome"] = outcome(train(*EXPERIMENT, own("model", Faulty)))
    return remembered["outcome"]


@pytest.mark.parametrize(("servers", "workers"), [(1, 3), (2, 2)])
@pytest.mark.slow
def test_one_fingerprint(train, single, servers, workers):
    run = train(*EXPERIMENT, own("model", Faulty), *parameter_server(workers, servers))
    assert outcome(run) == single
    assert run.summary["exact"]
    assert "keeps every tensor" not in run.output


@pytest.mark.parametrize("servers", [pytest.param(1, marks=slow), 2])
@pytest.mark.slow
def test_a_killed_and_a_frozen_worker_change_no_bit(train, single, tmp_path, servers):
    model = own("model", Struck, faults=[[2, "SIGKILL"], [4, "SIGSTOP"]])
    run = train(*EXPERIMENT, model, *parameter_server(3, servers))
    assert len(list(tmp_path.glob("struck-*"))) == 2
    assert outcome(run) == single
    assert "The run goes on without worker" in run.output


def test_a_worker_that_joins_during_a_validation_goes_on_to_train(train, single):
    run = train(*EXPERIMENT, own("model", Relieved), *parameter_server(2))
    assert run.summary["replica_rows"] == {"0": 1257, "1": 3 * 230}
    assert outcome(run) == single


def test_loader_workers_change_no_bit(train, single):
    run = train(*EXPERIMENT, own("model", Faulty), "trainer.loader_workers=1", *parameter_server(2))
    assert outcome(run) == single


@slow
def test_loader_workers_keep_random_augmentation(train):
    experiment = [own("model", parts.Plain), own("data", parts.noisy), "batch.size=8", "trainer.max_epochs=3"]
    assert outcome(train(*experiment, "trainer.loader_workers=2", *parameter_server(2))) == outcome(train(*experiment))


def test_one_asynchronous_worker_is_synchronous(train, single):
    run = train(*EXPERIMENT, own("model", Faulty), *parameter_server(1, servers=2), "strategy.mode=async")
    assert outcome(run) == single
    assert history(run, "staleness") == [0] * 9


@pytest.mark.slow
def test_more_servers_than_tensors(train):
    experiment = [*EXPERIMENT, "model=linear"]
    run = train(*experiment, *parameter_server(1, servers=3))
    assert len(run.weights) == 2
    assert outcome(run) == outcome(train(*experiment))


@pytest.mark.parametrize("precision", [pytest.param(32, marks=slow), "16-mixed"])
@pytest.mark.slow
def test_tied_frozen_and_unused_parameters_over_two_servers(train, precision):
    experiment = [own("model", parts.Awkward), own("data", parts.points), "batch.size=8", "optimizer=adamw"]
    experiment += ["trainer.max_epochs=3", "trainer.log_every_n_steps=1", f"trainer.precision={precision}"]
    experiment += ["batch.slicing=step"]
    spread, alone = train(*experiment, *parameter_server(2, servers=2)), train(*experiment)
    assert outcome(spread) == outcome(alone)
    assert history(spread, "loss_scale") == history(alone, "loss_scale")


@pytest.mark.slow
def test_a_callback_reaches_the_workers(train, single):
    meddler = parts.choice("callbacks", {"meddler": {"_target_": f"{Meddler.__module__}.Meddler"}})
    experiment = [*EXPERIMENT, own("model", Faulty), meddler]
    run = train(*experiment, *parameter_server(2, servers=2))
    assert outcome(run) == outcome(train(*experiment)) != single
    assert "the callback Meddler may use weights or gradients" in run.output


@pytest.mark.slow
def test_a_checkpoint_holds_every_servers_optimizer_state(train):
    experiment = [*EXPERIMENT, own("model", Faulty), parts.callbacks(ModelCheckpoint={"every_n_train_steps": 4})]
    spread, alone = (
        torch.load(next(train(*experiment, *layout).folder.rglob("*step=8.ckpt")), weights_only=True)
        for layout in (parameter_server(2, servers=2), [])
    )
    (ours,), (theirs,) = spread["optimizer_states"], alone["optimizer_states"]
    assert len(ours["state"]) == 6
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    torch.testing.assert_close(spread["state_dict"], alone["state_dict"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_local_run_with_no_worker_left_names_them_without_waiting_for_the_timeout(train):
    run = train(*faulty("dies", who="all", step=2), *parameter_server(2), "trainer.timeout=3600", code=1)
    opening, *losses = run.summary["error"].splitlines()
    assert opening == "No worker is left, and none can join."
    assert sorted(line.partition(" (")[0] for line in losses if "SIGKILL" in line) == ["worker 0", "worker 1"]
    assert run.summary["status"] == "failed"


@pytest.mark.parametrize("server", [0, pytest.param(1, marks=slow)])
@pytest.mark.slow
def test_a_killed_server_ends_the_workers(train, tmp_path, server):
    model = own("model", LosesServer, listing=str(tmp_path / "run-0" / "processes.json"), server=server)
    run = train(model, *parameter_server(2, servers=2), code=1)
    assert any(f"server {server} (" in line and "SIGKILL" in line for line in run.output.splitlines())
    pids = json.loads((tmp_path / "pids.json").read_text())
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_alive, pids)))
