"""What trains under the stock Trainer trains here to the same weights, and then to equal bits on any layout."""

import pytest

from tests.support.devices import GPU
from tests.support.layouts import parameter_server
from tests.support.runs import ddp
from tests.support.stock import Project, assert_as_stock, resumed

SWA = {"_target_": "StochasticWeightAveraging", "swa_lrs": 0.05, "swa_epoch_start": 2, "annealing_epochs": 3}
EMA = {"_target_": "EMAWeightAveraging", "decay": 0.7}


QUICK = {
    "gan": Project("GAN"),
    "contrastive": Project("Contrastive"),
    "fine-tuning": Project("FineTuned"),
}
OTHERS = {
    "gan with noise, BatchNorm and dropout": Project("GAN", model_settings={"random": True}, slices=4, is_random=True),
    "gan to max_steps": Project("GAN", trainer={"max_steps": 14}),
    "wasserstein gan": Project("Wasserstein"),
    "manual accumulation": Project("Manual"),
    "manual closure": Project("Closure"),
    "schedulers in attributes": Project("KeepsItsSchedulers"),
    "sharpness-aware": Project("SharpnessAware"),
    "torch.distributed in a library": Project("ThroughALibrary"),
    "SyncBatchNorm": Project("Normalised", model_settings={"synchronised": True}),
    "vae": Project("Variational", trainer={"limit_val_batches": 0}),
    "self-distillation": Project("SelfDistilling"),
    "sequence to sequence": Project(
        "Translating", trainer={"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    ),
    "forecasting": Project("Forecasting", trainer={"val_check_interval": 0.5, "limit_val_batches": 2}),
    "a step that schedules and stops": Project("WarmingUp", samples=152),
    "lbfgs": Project("SecondOrder", samples=180),
    "own backward": Project("OwnBackward", trainer={"limit_train_batches": 0.75, "check_val_every_n_epoch": 2}),
    "linear probe": Project("LinearProbe", trainer={"gradient_clip_val": 0.1}),
    "accumulation": Project("OneCycle", trainer={"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}),
    "accumulation by epoch": Project(
        callback={"_target_": "GradientAccumulationScheduler", "scheduling": {0: 3, 1: 1}}
    ),
    "ema": Project(callback=EMA),
    "swa": Project(callback=SWA, trainer={"max_epochs": 5}),
    "swa with BatchNorm": Project("Normalised", callback=SWA),
    "batch hooks": Project("Mixing"),
    "a list of outputs": Project("Collecting"),
    "validation hooks": Project(
        "Counting", trainer={"num_sanity_val_steps": -1}, metrics={"gathered": 21, "reduced": 21}
    ),
    "rank zero": Project("OnRankZero", trainer={"max_epochs": 6, "min_epochs": 3}, samples=180),
    "a hook ends an epoch": Project("Skipping", samples=152),
    "two validation loaders": Project("ValidatesTwice", "TwoValidations", trainer={"num_sanity_val_steps": 2}),
    "weighted sampler": Project("SelfDistilling", "Weighted", trainer={"max_epochs": 5}),
    "sampler on the global generator": Project(data="Weighted", data_settings={"own_generator": False}, is_random=True),
    "batch sampler": Project(data="Bucketed"),
    "no batch size": Project(data="Prebatched"),
    "combined loaders": Project("Consistent", "SemiSupervised"),
    "shortest of combined loaders": Project("Consistent", "SemiSupervised", data_settings={"mode": "min_size"}),
    "stream": Project("Reshuffling", "Streaming"),
    "endless stream": Project(data="Streaming", data_settings={"endless": True}, trainer={"max_steps": 9}),
    "stream with noise": Project(data="Streaming", data_settings={"noise": 0.1}, is_random=True),
}
ALL = QUICK | OTHERS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_stock_weights_and_one_fingerprint(train, command, name):
    project = ALL[name]
    run = train(*project.overrides)
    assert run.summary["exact"], run.output
    assert "Slicing changes the objective" not in run.output
    assert project.metrics.items() <= run.metrics.items()
    assert project.samples in (None, run.summary["samples"])
    if not project.is_random:
        assert_as_stock(run, project)

    fingerprint, metrics = run.fingerprint, run.metrics
    saving = f"trainer.checkpoint_every_n_steps={run.summary['steps'] // 2 + 1}"
    # With one slice, replicas may only idle after a resume.
    layout, later = (ddp(3), ["strategy=single"]) if run.config["batch"]["slices"] > 1 else ([], ddp(3))
    spread = train(*project.overrides, saving, *layout)
    assert (spread.fingerprint, spread.metrics, spread.summary["exact"]) == (fingerprint, metrics, True)
    again = resumed(command, spread, *later)
    assert (again.fingerprint, again.metrics, again.summary["exact"]) == (fingerprint, metrics, True)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_stock_weights_and_one_fingerprint_on_gpus(train, name):
    project = ALL[name]
    run = train(*project.overrides, GPU)
    assert run.summary["exact"] and "Restarting" not in run.stderr, run.output
    if not project.is_random and name != "vae":  # The oracle draws its noise on the CPU.
        assert_as_stock(run, project)
    spread = train(
        *project.overrides, GPU, *(ddp(1, 2) if run.config["batch"]["slices"] > 1 else ["trainer.graphs=false"])
    )
    assert (spread.fingerprint, spread.metrics, spread.summary["exact"]) == (run.fingerprint, run.metrics, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["accumulation", "validation hooks", "combined loaders", "stream", "ema", "fine-tuning"]
)
def test_a_parameter_server_gives_stock_weights(train, name):
    run = train(*ALL[name].overrides, *parameter_server(2, servers=2), "batch.slicing=step")

    assert run.summary["exact"], run.output
    assert_as_stock(run, ALL[name])


@pytest.mark.slow
def test_the_validation_that_closes_a_run_in_mid_epoch_does_not_steer_a_longer_one(train, command):
    short = train(*Project("PlateauByHand", trainer={"max_steps": 5}).overrides)
    longer = command(f"resume={short.folder}", "trainer.max_steps=12", folder=short.folder)

    assert_as_stock(longer, Project("PlateauByHand", trainer={"max_steps": 12}))


@pytest.mark.slow
def test_what_a_hook_changes_in_the_middle_of_a_manual_step_reaches_every_slice_once(train):
    project = Project("AutoClipping")

    assert_as_stock(train(*project.overrides, *ddp(2)), project)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "cause"),
    [
        (Project("Reinforcing", "Reinforcing"), "self.memory"),
        (
            Project(data="Streaming", data_settings={"noise": 0.1, "own_generator": True}),
            "the train stream keeps state",
        ),
    ],
    ids=["replay stream", "stream with a generator"],
)
def test_a_project_with_state_of_its_own_has_stock_weights_and_names_that(train, project, cause):
    run = train(*project.overrides)

    assert any(cause in reason for reason in run.summary["inexact_because"]), run.output
    assert_as_stock(run, project)
