"""A project in the shape of lightning-hydra-template, whose configs/ folder is read as it is."""

import shutil
import sys

import pytest
import yaml

from runner.config.identity import experiment_hash, with_own_places
from tests.support.runs import REPOSITORY, call, ddp

PROJECT = ["--config-dir", "configs", "model=tiny", "data=tiny"]
SETTINGS = ["batch.size=16", "batch.shuffle=false", "trainer.precision=64", "callbacks=default"]
STOCK = """
import hydra, lightning, runpy, torch
from omegaconf import OmegaConf
runpy.run_path("configs/resolvers.py")
data = hydra.utils.instantiate(OmegaConf.load("configs/data/tiny.yaml"), data_dir="data")
torch.manual_seed(0)
model = hydra.utils.instantiate(OmegaConf.load("configs/model/tiny.yaml"))
trainer = lightning.Trainer(max_epochs=4, precision=64, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(model, data)
assert trainer.optimizers[0].param_groups[0]["lr"] < 0.05
torch.save(model.state_dict(), "stock.pt")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    shutil.copytree(REPOSITORY / "tests/fixtures/template", tmp_path, dirs_exist_ok=True)


@pytest.fixture
def shown(command):
    return lambda *overrides: yaml.safe_load(command(*PROJECT, "--cfg", "job", "--resolve", *overrides).stdout)


@pytest.fixture
def job(tmp_path, monkeypatch):
    from runner.config.composition.compose import Composer

    def job(*overrides):
        composer = Composer([str(tmp_path / "configs")])
        return composer.job(composer.compose(["model=tiny", "data=tiny", *overrides]))

    monkeypatch.chdir(tmp_path)
    return job


@pytest.mark.slow
def test_it_trains_as_under_the_stock_trainer_on_any_layout_and_across_a_resume(train, command, tmp_path):
    import torch

    call(sys.executable, "-c", STOCK, cwd=tmp_path)
    one = train(*PROJECT, *SETTINGS, "trainer.max_epochs=4")
    three = train(*PROJECT, *SETTINGS, "trainer.max_epochs=2", *ddp(3))
    shutil.move(tmp_path / "data", tmp_path / "moved")
    command(f"resume={three.folder}", "trainer.max_epochs=4", "data.data_dir=moved")

    # In float64 the two differ only in the order of a sum.
    torch.testing.assert_close(one.weights, torch.load(tmp_path / "stock.pt"), rtol=0, atol=1e-12)
    assert command("compare", one.folder, three.folder).stdout.startswith("Identical: 2 runs of one experiment")
    assert (three.folder / "checkpoints/kept.ckpt").is_file()


def test_paths_lead_from_the_projects_root_unless_told_otherwise(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "src")
    config = job("hydra.run.dir=run", "callbacks=default").config
    assert config["data"]["data_dir"] == f"{tmp_path}/data/"
    assert config["callbacks"]["checkpoint"]["dirpath"] == f"{tmp_path}/src/run/checkpoints"
    assert job("paths.data_dir=here").config["data"]["data_dir"] == "here"
    assert job("+paths=default").config["data"]["data_dir"] == f"{tmp_path}/data/"
    monkeypatch.setenv("PROJECT_ROOT", "/elsewhere")
    assert job().config["data"]["data_dir"] == "/elsewhere/data/"


def test_a_recipe_may_set_some_of_the_paths(job, tmp_path):
    (tmp_path / "configs/experiment").mkdir()
    (tmp_path / "configs/experiment/far.yaml").write_text("# @package _global_\npaths: {root_dir: /far}")

    assert job("experiment=far").config["data"]["data_dir"] == "/far/data/"


def test_paths_are_left_out_where_nothing_needs_them(job):
    assert "paths" not in job("data=digits").config
    assert job("+paths.data_dir=here").config["paths"] == {"data_dir": "here"}


def test_the_groups_for_the_stock_trainer_leave_ours_working(job, capsys):
    assert job().config["logger"]["_target_"] == "runner.plugins.loggers.Wandb"
    assert not capsys.readouterr().err
    assert job("debug=overfit").config["debug"]["overfit"]
    assert "debug/overfit.yaml is for Lightning's own Trainer" in capsys.readouterr().err


def test_a_file_that_was_written_for_us_still_hides_the_built_in_one(job, tmp_path):
    (tmp_path / "configs/logger/wandb.yaml").write_text("_target_: my.Logger")
    assert job().config["logger"] == {"_target_": "my.Logger"}
    shutil.rmtree(tmp_path / "configs/trainer")
    (tmp_path / "configs/debug/overfit.yaml").write_text("# @package _global_\ntrainer: {max_steps: 7}")
    assert job("debug=overfit").config["trainer"]["max_steps"] == 7


@pytest.mark.parametrize("choice", ["trainer=default", "experiment=example"])
def test_the_trainer_group_sets_the_keys_that_we_share(job, tmp_path, choice):
    (tmp_path / "configs/experiment").mkdir()
    (tmp_path / "configs/experiment/example.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /trainer: default"
    )
    written = job("trainer.min_epochs=1", "trainer.max_epochs=7", "trainer.accelerator=cpu")

    assert job(choice).config["trainer"] == written.config["trainer"]


def test_a_trainer_group_that_was_written_for_us_is_still_added_with_a_plus(job, tmp_path):
    (tmp_path / "configs/trainer/default.yaml").write_text("max_epochs: 3")

    assert job("+trainer=default", "logger=none").config["trainer"]["max_epochs"] == 3


def test_the_trainer_groups_other_keys_get_what_to_set(job, command, capsys):
    job("trainer=default", "trainer.default_root_dir=elsewhere")
    assert "Set hydra.run.dir" in capsys.readouterr().err
    refused = command(*PROJECT, "trainer=ddp", code=2).stderr
    assert all(remedy in refused for remedy in ("strategy=ddp", "trainer.nodes"))
    unmet = command(*PROJECT, "trainer=default", "trainer.deterministic=true", "parity=fast", code=2).stderr
    assert "parity=exact" in unmet


def test_each_host_reads_the_data_from_its_own_root(job):
    leader, own = (job(f"paths.root_dir={root}", "data.split=[1]").config for root in ("/a", "/b"))
    leader["data"]["split"] = [2]

    assert with_own_places(leader, own)["data"] == {**leader["data"], "data_dir": "/b/data/"}


def test_a_release_run_keeps_its_hash_in_which_the_places_counted(job):
    summary = {"global_batch": 64, "slices": 8, "lr": 0.1}
    here, there = (job(f"paths.data_dir={place}", "hydra.run.dir=run").config for place in ("here", "there"))

    assert experiment_hash(here, summary) == experiment_hash(there, summary)
    assert experiment_hash(here, summary, as_first_release=True) != experiment_hash(
        there, summary, as_first_release=True
    )


def test_resolvers_are_read_anew_by_each_command(shown, tmp_path):
    file = tmp_path / "configs/resolvers.py"
    assert shown("data=digits")["model"]["net"]["width"] == 8
    file.write_text(file.read_text().replace("2 *", "3 *"))
    assert shown("data=digits")["model"]["net"]["width"] == 12


def test_a_missing_or_broken_resolver_is_named(command, tmp_path):
    missing = command(*PROJECT, "model.net.width=${triple:2}", code=2).stderr
    assert "triple" in missing and "resolvers.py" in missing
    (tmp_path / "configs/resolvers.py").write_text("import math\nmath.tripled")
    assert "resolvers.py, line 2, fails with AttributeError" in command(*PROJECT, code=2).stderr


def test_a_resolvers_result_must_be_one_that_a_run_can_store(job, command, tmp_path):
    with (tmp_path / "configs/resolvers.py").open("a") as file:
        file.write("import pathlib\nOmegaConf.register_new_resolver('pair', lambda: (1, pathlib.Path('a')))\n")
        file.write("OmegaConf.register_new_resolver('span', lambda: range(2))")

    assert job("+model.extra=${pair:}").config["model"]["extra"] == [1, "a"]
    assert "model.extra resolves to a range" in command(*PROJECT, "+model.extra=${span:}", code=2).stderr
