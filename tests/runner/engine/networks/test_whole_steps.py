"""By default any step trains as under the stock Trainer, with equal bits on any number of replicas."""

from functools import partial

import pytest
import torch

from tests.support.devices import GPU
from tests.support.layouts import fsdp, parameter_server
from tests.support.oracle import batches, history
from tests.support.runs import ddp
from tests.support.stock import Project, assert_as_stock, resumed
from tests.support.user_code.lightning_code import whole_steps

pytestmark = pytest.mark.filterwarnings("ignore")

project = partial(Project, module="whole_steps", trainer={"max_epochs": 2})


def together(steps, **settings):
    return project("Together", model_settings={"steps": steps}, **settings)


PRUNING = {"_target_": "ModelPruning", "pruning_fn": "l1_unstructured", "amount": 0.2}
QUICK = {
    "losses over the batch": together("Dice-Summed-ClassWeights-MaskedMean-MostlyIgnored"),
    "state": together("Counter-MoCo-VQVAE-LateCoupling"),
}
OTHERS = {
    "losses over pairs": together("Survival-Ranking-InBatchNegatives-Triplets-Decorrelating"),
    "noise in the step": together("NoisyNegatives-Mixup-Diffusion"),
    "awkward networks": together("Graph-Hooked-Checkpointed-Recomputing-Normed-MetaLearning"),
    "slices of one row": together("Skipping", slices=16),
    "hugging face": together("Encoder-OwnLoss"),
    "padded rows": project("LastState", "Padded", trainer={"max_epochs": 1}),
    "None on NaN": project("SkipsNaN"),
    "AUROC on logits": project("RawLogits"),
    "lazy layers": project("Lazy"),
    "pruning": project("InDouble", callback=PRUNING, trainer={"max_epochs": 4, "limit_val_batches": 0}),
    "pruning that keeps its masks": project("InDouble", callback=PRUNING | {"make_pruning_permanent": False}),
    "large and trained attributes": project("Remembering"),
    "hooks around the step": project("Watching"),
    "logging in forward": project("LogsInForward"),
    "BatchNorm that a hook unfreezes": project("Unfreezing"),
    "gan with a gradient penalty": project("PenalisedGAN"),
    "a backward pass for each output, and a call on rank zero": project("OnlineProbe"),
    "BatchNorm in a small batch": project("Normalising"),
    "BatchNorm over stacked rows": project("Stacking", "Larger", {}, {"rows": 128, "size": 64}),
    "sync_batchnorm": project(
        "Normalising",
        "Larger",
        {"images": True},
        {"rows": 140, "size": 64},
        trainer={"max_epochs": 2, "sync_batchnorm": True},
    ),
    "dropout": project("Dropping", is_random=True),
    "16-mixed": together("Dice-InBatchNegatives", trainer={"max_epochs": 2, "precision": "16-mixed"}, is_random=True),
    "bf16-mixed": together("Ranking-MoCo", trainer={"max_epochs": 2, "precision": "bf16-mixed"}, is_random=True),
}
ALL = QUICK | OTHERS
PLAIN = [f"data._target_={whole_steps.__name__}.rows", "trainer.precision=64", "batch.size=16", "batch.shuffle=false"]
SOFT_F1 = [f"task.loss._target_={whole_steps.__name__}.soft_f1", "+task.loss._partial_=true"]


def logged(run):
    timed = ("seconds", "samples_per_second", "tokens_per_second", "waiting_share", "peak_memory", "replica")
    return [{name: value for name, value in line.items() if not name.startswith(timed)} for line in run.records]


def assert_one_fingerprint(train, command, run, overrides):
    """On 3 replicas, and then resumed on 2."""
    expected = run.fingerprint, logged(run), True
    spread = train(*overrides, f"trainer.checkpoint_every_n_steps={run.summary['steps'] // 2 + 1}", *ddp(3))
    assert (spread.fingerprint, logged(spread), spread.summary["exact"]) == expected, spread.output
    again = resumed(command, spread, *ddp(2))
    assert (again.fingerprint, logged(again), again.summary["exact"]) == expected, again.output


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_stock_results_and_one_fingerprint(train, command, name):
    run = train(*ALL[name].overrides)

    assert run.summary["exact"] and run.summary["slicing"] == "networks", run.output
    assert run.summary.get("sliced_parameters") or name == "BatchNorm in a small batch"
    if not ALL[name].is_random:
        for key, values in assert_as_stock(run, ALL[name]).items():
            # Lightning keeps what it logs in float32.
            assert key == "epoch" or history(run, key) == pytest.approx(values, rel=1e-6), key
    assert_one_fingerprint(train, command, run, ALL[name].overrides)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)])
def test_mixed_precision_is_near_a_plain_loop(train, precision, dtype):
    run = train(*together("Dice-Ranking", trainer={"max_epochs": 2, "precision": precision}).overrides)

    torch.manual_seed(0)
    model, scaler = whole_steps.Together("Dice-Ranking"), torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    optimizer = model.configure_optimizers()
    for inputs, targets in batches(whole_steps.rows()["train"], 16, 8):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = sum(step.loss(inputs.float(), targets) for step in model.steps.values())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    # Each slice's gradient is rounded by itself. One step more or less moves a weight by 0.04.
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=0.005)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_probe_gives_a_gpu_no_index_beyond_a_slice(train):
    graph = together("Graph")

    assert_as_stock(train(*graph.overrides, GPU), graph)


@pytest.mark.slow
def test_state_that_no_checkpoint_can_hold_is_named_and_left_alone(train):
    run = train(*project("Replaying").overrides)

    assert "self.memory" in run.summary["inexact_because"][0]
    assert_as_stock(run, project("Replaying"))


@pytest.mark.slow
def test_a_plain_model_with_its_own_loss(train, command):
    overrides = [
        f"model._target_={whole_steps.__name__}.plain",
        *PLAIN,
        *SOFT_F1,
        "trainer.max_steps=7",
        "optimizer.momentum=0",
    ]
    run = train(*overrides)

    torch.manual_seed(0)
    model = whole_steps.plain([6], 3).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in batches(whole_steps.rows()["train"], 16, 7):
        optimizer.zero_grad()
        whole_steps.soft_f1(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(run.weights, model.state_dict(), rtol=0, atol=1e-12)
    assert_one_fingerprint(train, command, run, overrides)


@pytest.mark.slow
def test_under_step_a_collate_function_pads_the_whole_batch(train, command):
    padded = project("DeclaredLastState", "Padded", trainer={"max_epochs": 1})
    run = train(*padded.overrides)

    assert (run.summary["slicing"], run.config["batch"]["collate"]) == ("step", "whole")
    assert_as_stock(run, padded)
    assert_one_fingerprint(train, command, run, padded.overrides)
    assert train(*padded.overrides, "batch.slicing=step", "batch.collate=slices").fingerprint != run.fingerprint


def test_with_in_batch_negatives_each_of_two_replicas_computes_half_of_the_rows(train, tmp_path):
    def rows(steps):
        (folder := tmp_path / f"after-{steps}").mkdir()
        counted = project("Counted", "Larger", {"folder": folder}, {"rows": 160}, trainer={"max_steps": steps})
        train(*counted.overrides, *ddp(2))
        return [sum(map(int, file.read_text().split())) for file in folder.iterdir()]

    # The difference leaves out the probes, at steps 1 and 2. Each of the 5 steps encodes two views of 16 rows.
    assert [late - early for early, late in zip(rows(3), rows(8), strict=True)] == [5 * 16, 5 * 16]


@pytest.mark.parametrize(("size", "slices"), [(63, 1), (100, 3), pytest.param(512, 8, marks=pytest.mark.slow)])
def test_batch_norm_gets_slices_of_32_rows(train, size, slices):
    run = train(*project("Normalising", "Larger", {}, {"rows": size, "size": size}).overrides)

    assert run.config["batch"]["slices"] == slices


def test_batch_norm_sees_all_of_a_short_batch(train):
    short = project("Normalising", "Larger", data_settings={"rows": 40, "size": 128})

    assert_as_stock(train(*short.overrides), short)


@pytest.mark.parametrize(
    ("overrides", "slicing"),
    [
        pytest.param([f"model._target_={whole_steps.__name__}.Centring", *PLAIN], "step", id="rows apart"),
        pytest.param(
            [f"model._target_={whole_steps.__name__}.Centring", "+model.is_centring=true", *PLAIN],
            "networks",
            id="mixed",
        ),
        pytest.param(project("Declared").overrides, "step", id="loss_weight"),
    ],
)
def test_auto_slices_the_step_only_where_that_is_known_to_be_right(train, overrides, slicing):
    run = train(*overrides, "trainer.max_steps=1")

    assert run.summary["slicing"] == run.config["batch"]["slicing"] == slicing


def test_a_declared_weight_that_a_trial_contradicts_is_refused(train):
    run = train(*project("WronglyDeclared").overrides, code=2)

    assert "Slicing changes the objective" in run.stderr and "batch.slicing=networks" in run.stderr
    assert not run.records


def test_max_steps_is_refused_where_it_would_cut_a_manual_step_short(train):
    cut_short, long_enough = (Project("Manual", trainer={"max_epochs": 5, "max_steps": steps}) for steps in (8, 50))

    assert "has made 4 in 8 batches" in train(*cut_short.overrides, code=2).stderr
    assert_as_stock(train(*long_enough.overrides), long_enough)


@pytest.mark.slow
def test_a_run_on_step_saves_and_stops_when_its_model_begins_to_mix_rows(train):
    turning = [
        f"model._target_={whole_steps.__name__}.Centring",
        f"+callbacks.own._target_={whole_steps.__name__}.BeginsCentring",
    ]
    run = train(*turning, *PLAIN, "trainer.max_steps=20", *ddp(2), code=2)

    assert "mixes rows" in run.stderr and "batch.slicing=networks" in run.stderr
    assert (run.folder / "checkpoints" / "step-000000016.ckpt").exists(), run.output


@pytest.mark.slow
@pytest.mark.parametrize("layout", [fsdp(2), parameter_server(2)], ids=["fsdp", "parameter server"])
def test_a_strategy_that_slices_the_step_refuses_one_that_may_need_the_whole_batch(train, layout):
    run = train(*project("Step").overrides, *layout, code=2)

    assert "strategy=ddp" in run.stderr and "batch.slicing=step" in run.stderr


def test_manual_optimization_is_refused_under_step(train):
    assert "batch.slicing=networks" in train(*project("PenalisedGAN").overrides, "batch.slicing=step", code=2).stderr


def test_replicas_that_part_are_told_what_to_look_for(train):
    run = train(*project("Unseeded").overrides, *ddp(2), code=1)

    assert "a different loss from replica 0" in run.stderr and "generator that has no seed" in run.stderr
