import itertools
import os
from contextlib import closing

import pytest
from hypothesis import settings

from runner.launch.local.spawner import Spawner
from tests.support import simulated_cuda
from tests.support.runs import REPOSITORY, Command, in_this_process

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("KUBERNETES_SERVICE_HOST", None)  # If the tests run in a pod, their tasks still wait for none.
# So that a config's _target_ can name a part under tests/.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not simulated_cuda.has_a_real_gpu():
        pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def simulating_zygote():
    with closing(Spawner()) as spawner:
        yield spawner


@pytest.fixture(autouse=True)
def simulated_device(request):
    """On a host without a GPU, every process that a `gpu` test starts gets two simulated ones."""
    if not request.node.get_closest_marker("gpu") or simulated_cuda.has_a_real_gpu():
        yield False
        return
    request.getfixturevalue("zygote")  # First, or it would take the one below for the whole session's.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in simulated_cuda.environment().items():
            patch.setenv(name, value)
        with request.getfixturevalue("simulating_zygote").following():
            yield True


@pytest.fixture(scope="session")
def zygote():
    """Importing torch takes longer than most test runs, so those made in this process share one zygote."""
    with Spawner.kept() as spawner:
        yield spawner


@pytest.fixture
def command(zygote, tmp_path, monkeypatch):
    """command("plan", "seed=1") runs any command line in tmp_path, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, code=0, folder=None: in_this_process(arguments, folder).expect(code)


@pytest.fixture
def train(command, tmp_path):
    """train("seed=1") trains into a new folder, on the CPU and with no logger unless told otherwise."""
    numbers = itertools.count()

    def train(*overrides, code=0):
        folder = tmp_path / f"run-{next(numbers)}"
        return command(*with_test_defaults(overrides, folder), code=code, folder=folder)

    return train


@pytest.fixture
def launch(tmp_path):
    """launch("seed=1") starts `python -m runner` as a user would, and returns without waiting."""
    started = []

    def launch(*arguments, env=None, plain=False, folder=None, prefix=(), cwd=tmp_path, warm=False):
        if not plain:
            folder = folder or tmp_path / f"launched-{len(started)}"
            arguments = with_test_defaults(arguments, folder)
        started.append(Command(arguments, cwd, folder, env, prefix, warm))
        return started[-1]

    yield launch
    for one in started:
        one.close()


def with_test_defaults(overrides, folder):
    given = {str(override).partition("=")[0] for override in overrides}
    defaults = {"logger": "none", "trainer.accelerator": "cpu", "hydra.run.dir": folder}
    return [*(f"{key}={value}" for key, value in defaults.items() if key not in given), *overrides]
