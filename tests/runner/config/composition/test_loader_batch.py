"""batch.size=loader is the run that has the loader's numbers written out."""

import pytest
from torch.utils.data import DataLoader

from runner.config.composition.compose import Composer
from runner.engine.assembly.sources import loader_batch
from runner.errors import InputError
from tests.support.runs import ddp
from tests.support.stand_ins.clusters import Cluster
from tests.support.user_code.lightning_code import projects

PROJECTS = "tests.support.user_code.lightning_code.projects"
MODEL = f"model._target_={PROJECTS}.Classifier"
SIZED = [MODEL, f"data._target_={__name__}.Sized", "+data.rows=12", "trainer.precision=64", "trainer.max_epochs=1"]
LOADER = "batch.size=loader"


class Sized(projects.Data):
    def __init__(self, rows, shuffle=False):
        super().__init__()
        self.rows, self.shuffle = rows, shuffle

    def train_dataloader(self):
        return DataLoader(self.train_rows, self.rows, self.shuffle)


class WithLoaders(projects.Classifier):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def train_dataloader(self):
        return DataLoader(projects.table(60, 1), self.rows)


def plain():
    return {"train": projects.table(60, 1)}


def loaders():
    return {"train": DataLoader(projects.table(60, 1), 7, shuffle=True)}


@pytest.fixture
def asked():
    return []


@pytest.fixture
def config(asked, tmp_path, monkeypatch):
    """The loader is read in this process, by the function that a training process would call."""

    def ask(job):
        asked.append(job)
        return loader_batch(job.config, not job.tasks)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/shuffled.yaml").write_text("# @package _global_\nbatch: {size: loader, shuffle: true}")
    composer = Composer(ask_loader=ask)
    return lambda *overrides: composer.job(composer.compose(overrides)).config


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ([LOADER], ["batch.size=12", "batch.shuffle=false"]),
        ([LOADER, "batch.shuffle=true"], ["batch.size=12", "batch.shuffle=true"]),
        (["experiment=shuffled"], ["batch.size=12", "batch.shuffle=true"]),
        ([], ["batch.size=12", "batch.shuffle=false"]),
    ],
)
def test_the_config_is_that_of_the_numbers(config, given, written):
    read = ["+model.sizes=['${batch.size}','${batch.shuffle}']"]

    assert config(*SIZED, *read, *given) == config(*SIZED, *read, *written)


@pytest.mark.parametrize(
    ("data", "size"),
    [("Weighted", 16), ("Streaming", 16), ("Bucketed", 64), ("Prebatched", 64), ("SemiSupervised", 64)],
)
def test_what_a_loader_decides_for_itself_keeps_its_default(config, data, size):
    batch = config(MODEL, f"data._target_={PROJECTS}.{data}", LOADER)["batch"]

    assert (batch["size"], batch["shuffle"]) == (size, True)


def test_loaders_that_a_function_returns_are_read_too(config):
    assert config(f"data._target_={__name__}.loaders", LOADER)["batch"]["size"] == 7


def test_each_data_config_is_built_once(config, asked):
    batches = [config(*SIZED, LOADER, more)["batch"] for more in ("seed=1", "seed=2", "+data.shuffle=true")]
    own = [f"model._target_={__name__}.WithLoaders", f"data._target_={__name__}.WithLoaders", LOADER]

    assert [batch["shuffle"] for batch in batches] == [False, False, True] and len(asked) == 2
    assert [config(*own, f"+model.rows={rows}")["batch"]["size"] for rows in (5, 6)] == [5, 6]


def test_data_is_not_built_for_a_config_that_does_not_need_its_loader(config, asked):
    for overrides in ([], ["+note=${batch.size}"], SIZED, [*SIZED, "data.rows=${batch.size}"]):
        assert config(*overrides)["batch"]["size"] == 64
    assert not asked


def test_the_arithmetic_is_checked_with_the_loaders_size(config):
    with pytest.raises(InputError, match=r"batch\.slices=16 is more than batch\.size=12"):
        config(*SIZED, LOADER, "batch.slices=16")
    assert config(*SIZED, "data.rows=100", "batch.slices=100")["batch"]["slices"] == 100


def test_data_without_a_loader_and_a_circle_are_refused(config, asked):
    with pytest.raises(InputError, match=r"has none.\n.*batch\.size=64"):
        config(LOADER)
    with pytest.raises(InputError, match="Write a number in one of the two places"):
        config(*SIZED, LOADER, "data.rows=${batch.size}")
    assert not asked
    with pytest.raises(InputError, match="plain, has none"):
        config(LOADER, f"data._target_={__name__}.plain")


@pytest.mark.slow
def test_it_trains_plans_and_resumes_as_the_written_numbers_do(train, command):
    written = train(*SIZED, "batch.size=12", "batch.shuffle=false", "trainer.max_epochs=2")
    run = train(*SIZED, LOADER, *ddp(2))
    command(*SIZED, LOADER, f"resume={run.folder}", "trainer.max_epochs=2")

    assert run.config["batch"] == written.config["batch"]
    assert (run.fingerprint, run.summary["experiment_hash"]) == (
        written.fingerprint,
        written.summary["experiment_hash"],
    )
    assert "12 rows" in command("plan", *SIZED).stdout
    assert "12 rows" in command("plan", *SIZED, LOADER).stdout


@pytest.mark.slow
@pytest.mark.parametrize("size", [[], [LOADER]])
def test_a_sweep_gives_each_job_its_own_and_can_be_run_again(command, tmp_path, size):
    sweep = ["-m", *SIZED, *size, "data.rows=12,20", "logger=none", "hydra.sweep.dir=sweep"]
    assert command(*sweep, folder=tmp_path / "sweep/1").summary["global_batch"] == 20
    again = command(*sweep, folder=tmp_path / "sweep/0")

    assert again.summary["global_batch"] == 12 and again.stdout.count("is left as it is") == 2


@pytest.mark.slow
def test_the_tasks_of_a_cluster_agree_on_it(launch, tmp_path):
    cluster = Cluster(launch, tmp_path, [*SIZED, "strategy=ddp"], worker=2)
    first, _ = (task.wait() for task in [cluster.start("worker", index) for index in range(2)])

    assert (first.summary["global_batch"], first.summary["replicas"]) == (12, 2)
