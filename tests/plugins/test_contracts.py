"""The built-in choices pass the suites that plugin authors inherit, and faulty parts fail them."""

import itertools

import pytest
from torch import nn

from runner import testing
from runner.contracts import Placement
from tests.support.stand_ins.clusters import LOCAL_SSH, LOOPBACK, free_addresses, tf_config
from tests.support.user_code.plugin_parts import choices


def each(*names):
    @pytest.fixture(autouse=True, params=names)
    def choose(self, request):
        self.choice = request.param

    return choose


class TestModels(testing.ModelContract):
    choose = each("linear", "mlp", "cnn", "resnet")


class TestDigits(testing.DataContract):
    choice = "digits"


class TestPoints(testing.DataContract):
    choice = "points"


class TestClassification(testing.TaskContract):
    choice = "classification"


class TestRegression(testing.TaskContract):
    choice, overrides = "regression", ("data=points",)


class TestScaling(testing.ScalingContract):
    choose = each(*choices("scaling"))


class TestSchedulers(testing.SchedulerContract):
    choose = each(*choices("scheduler"))


@pytest.mark.slow
class TestSharding(testing.ShardingContract):
    choose = each("auto", "data", "off")


@pytest.mark.slow
class TestStrategies(testing.StrategyContract):
    choose = each(*choices("strategy"))


class TestLoggers(testing.LoggerContract):
    choose = each(*(pytest.param(one, marks=pytest.mark.slow) if one == "mlflow" else one for one in choices("logger")))

    @pytest.fixture(autouse=True)
    def local_store(self, tmp_path_factory, monkeypatch):
        monkeypatch.chdir(tmp_path_factory.mktemp("store"))
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def job(system):
    """The variables of a job's two tasks on this host."""
    addresses = free_addresses(2)
    port = addresses[0].rpartition(":")[2]
    pod = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "WORLD_SIZE": "2"}
    torchrun = {**pod, "TORCHELASTIC_RUN_ID": "job", "GROUP_WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "2"}
    step = {"SLURM_JOB_ID": port, "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}
    return [
        {
            "TF_CONFIG": {"TF_CONFIG": tf_config({"worker": addresses}, "worker", int(rank))},
            "PyTorchJob": {**pod, "RANK": rank},
            "torchrun": {**torchrun, "RANK": rank, "LOCAL_RANK": rank},
            "Slurm": {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank},
        }[system]
        for rank in "01"
    ]


@pytest.mark.slow
class TestClusters(testing.ClusterContract):
    @pytest.fixture(autouse=True, params=[*choices("cluster"), "TF_CONFIG", "PyTorchJob", "torchrun", "Slurm"])
    def choose(self, request):
        self.choice = request.param
        if self.choice == "ssh":
            self.overrides = ["cluster.hosts=[a,b]", f"cluster.command=[sh,'{LOCAL_SSH}']"]
        elif self.choice not in choices("cluster"):
            self.choice, self.environments = "auto", job(request.param)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows.flatten(1)) / self.calls


def decaying():
    calls = itertools.count(1)
    return lambda step: 1 / next(calls)


@pytest.mark.parametrize(
    ("suite", "choice", "target", "test"),
    [
        (testing.ModelContract, "mlp", "Counting", "test_the_state_dict_holds_all_that_training_changes"),
        (testing.SchedulerContract, "constant", "decaying", "test_depends_on_the_step_alone"),
    ],
)
def test_hidden_state_fails_the_suite(suite, choice, target, test):
    contract = suite()
    contract.choice, contract.overrides = choice, [f"{suite.group}._target_={__name__}.{target}"]
    with pytest.raises(AssertionError):
        getattr(contract, test)()


class Lonely:
    """A cluster whose every task takes itself for the first."""

    def join(self, wanted):
        return Placement("lonely", ["a", "b"], 0, [1, 1], {"trainer.nodes": 2}, LOOPBACK, [1], LOOPBACK, "token")


def test_a_cluster_whose_tasks_take_one_place_fails_the_suite():
    contract = testing.ClusterContract()
    contract.choice, contract.overrides = "local", [f"cluster._target_={__name__}.Lonely"]
    contract.environments = [{}, {}]
    with pytest.raises(AssertionError, match="At index 0 diff: 0 != 1"):
        contract.test_every_task_finds_its_own_place_in_one_job()


class Forwards:
    """A logger that cannot take a step twice."""

    def open(self, run):
        self.step = 0

    def log(self, record):
        assert record["step"] > self.step, "it goes back"
        self.step = record["step"]

    def close(self, summary):
        return None


def test_a_logger_that_cannot_go_back_fails_the_suite(tmp_path):
    contract = testing.LoggerContract()
    contract.choice, contract.overrides = "tensorboard", [f"logger._target_={__name__}.Forwards"]
    with pytest.raises(AssertionError, match="it goes back"):
        contract.test_takes_a_run_that_fails_restarts_and_finishes_and_leaves_its_files_alone(tmp_path)


@pytest.mark.slow
def test_a_strategy_that_drops_the_control_flags_fails_the_suite(tmp_path):
    contract = testing.StrategyContract()
    contract.choice, contract.nodes = "single", [1]
    contract.overrides = ["strategy._target_=tests.support.user_code.faulty.deaf_strategy.Deaf"]
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        contract.test_a_run_that_is_asked_to_stop_saves_and_resumes(tmp_path)
