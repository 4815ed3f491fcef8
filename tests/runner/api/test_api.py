import gc
import json
import random
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch

import runner
from runner.engine.device.digests import fingerprint
from runner.trained.isolation import own_hydra
from tests.support.runs import DEADLINE, REPOSITORY, is_alive, wait_until

SHORT = ["logger=none", "trainer.accelerator=cpu", "trainer.max_steps=2"]
WITNESS = """
import json, os, pathlib, torch

def net(num_outputs):
    pathlib.Path("seen.json").write_text(json.dumps([__file__, os.environ.get("API_TEST"), os.getppid()]))
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(num_outputs))

def failing():
    raise ValueError("no model today")
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_importing_is_light():
    code = "import sys, runner; runner.run, runner.load; print({'torch', 'hydra', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=DEADLINE) == "set()\n"


def test_runs_and_resumes_to_the_command_lines_fingerprint(train):
    half = runner.run(" ".join(SHORT))
    assert half == {**json.loads(Path(half["folder"], "summary.json").read_text()), "folder": half["folder"]}
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(runner.run, [f"resume={half['folder']}", "trainer.max_steps=4"]).result(DEADLINE)
    assert (whole["folder"], whole["fingerprint"]) == (half["folder"], train("trainer.max_steps=4").fingerprint)
    assert runner.run([f"resume={half['folder']}"]) == whole


def test_leaves_the_caller_as_it_was(tmp_path):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, gc.get_threshold(), list(sys.path), hydra.version.getbase(), hydra.compose("mine")

    (tmp_path / "mine.yaml").write_text("answer: 42")
    torch.ones(512, 512) @ torch.ones(512, 512)
    with own_hydra(), hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        before = state()
        assert runner.run([*SHORT, "trainer.threads=2"])["steps"] == 2
        assert state() == before


def test_one_zygote_follows_the_callers_folder_path_and_environment(tmp_path, monkeypatch):
    zygotes = set()
    for name, value in (("one", "set"), ("two", None)):
        (tmp_path / name / "code").mkdir(parents=True)
        (tmp_path / name / "code/witness.py").write_text(WITNESS)
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / name)
            patch.syspath_prepend(tmp_path / name / "code")
            if value:
                patch.setenv("API_TEST", value)
            runner.run([*SHORT, "model._target_=witness.net"])
        *seen, zygote = json.loads((tmp_path / name / "seen.json").read_text())
        assert seen == [str(tmp_path / name / "code/witness.py"), value]
        zygotes.add(zygote)
    assert len(zygotes) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("modle=cnn", "Did you mean model"),
        ("-m seed=0,1", "one run"),
        ("seed='1", "Pass a list"),
        ({"seed": 1}, "Pass strings"),
        ("model._target_=__main__.Net", "model._target_=parts.Net"),
        ("logger=none model._target_=no.such", "cannot be imported"),
    ],
)
def test_wrong_input_raises(overrides, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(overrides)


def test_a_failed_run_raises(tmp_path):
    (tmp_path / "witness.py").write_text(WITNESS)
    with pytest.raises(runner.RunError, match="no model today"):
        runner.run([*SHORT, "model._target_=witness.failing"])


@pytest.mark.slow
def test_an_unguarded_script_trains_and_its_zygote_dies_with_it(tmp_path):
    (tmp_path / "witness.py").write_text(WITNESS)
    overrides = ["trainer.max_steps=2", "strategy=ddp", "trainer.nodes=2", "model._target_=witness.net"]
    (tmp_path / "script.py").write_text(f"import os, runner\nrunner.run({overrides})\nos._exit(7)")
    assert subprocess.run([sys.executable, "script.py"], timeout=DEADLINE).returncode == 7
    zygote = json.loads((tmp_path / "seen.json").read_text())[2]
    wait_until(lambda: not is_alive(zygote))


@pytest.mark.parametrize(("precision", "dtype"), [(32, torch.float32), (64, torch.float64)])
def test_loads_the_trained_model_and_draws_no_random_number(precision, dtype):
    def randomness():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    summary = runner.run([*SHORT, f"trainer.precision={precision}", "model.batch_norm=true"])
    before = randomness()
    model = runner.load(summary["folder"])
    assert randomness() == before
    assert not model.training and model(torch.zeros(1, 1, 8, 8, dtype=dtype)).shape == (1, 10)
    assert fingerprint(model.state_dict()) == summary["fingerprint"]
    # The last step had the only validation.
    assert fingerprint(runner.load(summary["folder"], "best").state_dict()) == summary["fingerprint"]
    torch.save({}, Path(summary["folder"], "weights.pt"))
    with pytest.raises(runner.InputError, match="has the fingerprint"):
        runner.load(summary["folder"])


def test_loads_a_lazy_model_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "lazy_witness.py").write_text(WITNESS)
    summary = runner.run([*SHORT, "model._target_=lazy_witness.net"])
    monkeypatch.chdir(tmp_path / "outputs")
    assert fingerprint(runner.load(summary["folder"]).state_dict()) == summary["fingerprint"]
    assert Path.cwd() == tmp_path / "outputs"


def test_loading_says_when_another_projects_module_of_that_name_is_imported(tmp_path, monkeypatch):
    folders = []
    for project in (tmp_path / "first", tmp_path / "second"):
        project.mkdir()
        (project / "namesake.py").write_text(WITNESS)
        monkeypatch.chdir(project)
        folders.append(runner.run([*SHORT, "model._target_=namesake.net"])["folder"])

    runner.load(folders[0])
    with pytest.warns(UserWarning, match=r"built from .*first/namesake\.py.*the run used .*second/namesake\.py"):
        runner.load(folders[1])


def test_loads_a_run_of_the_first_format(tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", tmp_path / "old")
    with pytest.raises(runner.InputError, match="Resume it first"):
        runner.load(folder)
    with pytest.raises(runner.InputError, match="no validation score"):
        runner.load(folder, "best")
    summary = runner.run(f"resume={folder}")
    summary.pop("model_arguments", None)
    (folder / "summary.json").write_text(json.dumps(summary))
    assert fingerprint(runner.load(folder).state_dict()) == summary["fingerprint"]
