"""Our config loader composes what Hydra's own loader does."""

from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.types import RunMode
from omegaconf import OmegaConf

from runner.config.composition.compose import Composer

JOBS = [
    [],
    ["seed=3", "+mine.list=[1,2]", "model.hidden=[4]", "~trainer.timeout", "hydra.job.name=other"],
    [],
    ["experiment=multi_worker_cnn", "optimizer=adam", "hydra/launcher=basic"],
    ["experiment=follows"],
    ["experiment=follows", "debug=smoke"],
]


@pytest.fixture
def composer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "experiment/follows": "defaults:\n  - /tuned: ${debug}\n  - _self_",
        "tuned/none": "optimizer: {lr: 0.5}",
        "tuned/smoke": "optimizer: {lr: 0.25}",
    }
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(f"# @package _global_\n{text}")
    return Composer()


def test_runs_and_a_sweeps_jobs_compose_as_in_hydra(composer):
    plain = ConfigLoaderImpl(composer.loader.get_search_path())
    expected = [OmegaConf.to_container(plain.load_configuration("lockstep", job, RunMode.RUN)) for job in JOBS]
    sweep = composer.hydra.compose_config("lockstep", [], RunMode.MULTIRUN)

    assert [OmegaConf.to_container(composer.compose(job)) for job in JOBS] == expected
    assert [OmegaConf.to_container(composer.loader.load_sweep_config(sweep, job)) for job in JOBS] == expected
    assert [config["optimizer"]["lr"] for config in expected[-2:]] == [0.5, 0.25]
