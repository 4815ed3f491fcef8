import ast
import re
from functools import reduce

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from runner.config.build import build
from runner.config.composition.compose import Composer
from tests.support.runs import REPOSITORY

STOP = "pytorch_lightning.callbacks.EarlyStopping"
SETTINGS = yaml.safe_load("""
{seed: 7, parity: fast, data.root: somewhere, task.class_weights: [1.0, 2.0], task.monitor: val/f1,
 task.loss._target_: torch.nn.NLLLoss, task.metrics.mine._target_: my.Metric,
 optimizer.lr: 0.5, optimizer.momentum: 0.9, optimizer.weight_decay: 0.25, scaling.factor: 2, scaling.warmup_steps: 3,
 logger.project: p, logger.entity: e, logger.name: a, logger.group: g, logger.tags: [x], logger.mode: offline,
 batch.size: 32, batch.slices: 4, batch.shuffle: false, trainer.nodes: 2, trainer.devices: 2, trainer.accelerator: cpu,
 trainer.precision: bf16-mixed, trainer.threads: 2, trainer.loader_workers: 1, trainer.max_epochs: 2,
 trainer.max_steps: 5, trainer.gradient_clip_val: 1.5, trainer.log_every_n_steps: 2,
 trainer.validate_every_n_steps: 4, trainer.timeout: 9}
""")
CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted((REPOSITORY / "conf").glob("*/*.yaml"))]

NEEDS = {"cluster=ssh": ["cluster.hosts=[a]", "cluster.command=[sh]"], "model=huggingface": ["model.name=a"]}
NEEDS["model=script"] = ["model.path=a", "data=script"]
NEEDS |= {f"data={name}": ["data.path=a"] for name in ("text", "conversations", "image_folder", "datasets")}
NEEDS |= {f"data={name}": ["data.path=a", "data.target=b", "batch.slices=2"] for name in ("table", "shards")}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(*overrides, recipe=None):
        if recipe:
            (tmp_path / "conf/experiment").mkdir(parents=True)
            (tmp_path / "conf/experiment/mine.yaml").write_text(f"# @package _global_\n{recipe}\n")
            overrides = ("experiment=mine", *overrides)
        composer = Composer()
        return composer.job(composer.compose(overrides))

    return job


def test_public_keys_are_set_without_a_plus(job):
    config = job("data=mnist", "scaling=linear", *(f"{key}={value}" for key, value in SETTINGS.items())).config

    assert {key: reduce(dict.get, key.split("."), config) for key in SETTINGS} == SETTINGS


@pytest.mark.parametrize("choice", [choice for choice in CHOICES if choice != "task=auto"])
def test_every_built_in_choice_passes_its_schema(job, choice):
    group, name = choice.split("=")

    assert job(choice, *NEEDS.get(choice, ())).choices[group] == name


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        (["model._target_=my.Net", "model.dropout=0.0"], None),
        (["model._target_=my.Net", "+model.dropout=0.0"], None),
        ([], "model: {_target_: my.Net, dropout: 0.0}"),
    ],
)
def test_a_target_keeps_the_users_settings_and_none_of_the_displaced_choices(job, overrides, recipe):
    assert job(*overrides, recipe=recipe).config["model"] == {"_target_": "my.Net", "dropout": 0.0}


def test_another_optimizer_keeps_only_the_rate(job):
    assert job("optimizer._target_=torch.optim.RMSprop").config["optimizer"] == {
        "_target_": "torch.optim.RMSprop",
        "lr": 0.1,
    }


def test_a_rate_in_exponent_form_is_a_number(job):
    assert job(recipe="optimizer: {lr: 1e-3}").config["optimizer"]["lr"] == 0.001


def test_a_bare_off_chooses_no_sharding(job):
    assert job(recipe="defaults:\n  - override /sharding: off").choices["sharding"] == "off"


@pytest.mark.parametrize(
    ("overrides", "recipe"),
    [
        (["callbacks=early_stopping", "callbacks.early_stopping.patience=7"], None),
        (["callbacks=[early_stopping]", "callbacks.early_stopping.patience=7"], None),
        ([f"callbacks.stop._target_={STOP}", "callbacks.stop.patience=7"], None),
        ([f"callbacks={{stop:{{_target_:{STOP},patience:7}}}}"], None),
        ([f"callbacks=[{{_target_:{STOP},patience:7}}]"], None),
        ([], f"callbacks:\n  - {{_target_: {STOP}, patience: 7}}"),
    ],
)
def test_ways_to_give_a_callback(job, overrides, recipe):
    made = job(*overrides, recipe=recipe)
    (callback,) = made.config["callbacks"].values()

    assert (callback["_target_"], callback["patience"]) == (STOP, 7)
    assert made.overrides == (["experiment=mine"] if recipe else overrides)


def test_text_that_looks_like_an_interpolation_stays_text(job):
    name = job(r"logger.name='cost \${seed}'").config["logger"]["name"]

    assert name == "cost ${seed}"
    assert build("x", {"_target_": "types.SimpleNamespace", "name": name}).name == name


@given(st.lists(st.sampled_from(["${", "}", "\\", "$", "a", ":"]), max_size=6).map("".join), st.booleans())
def test_any_text_reaches_a_target_unchanged(text, recursive):
    node = {"_target_": "types.SimpleNamespace", "_recursive_": recursive, "name": text, "more": {"tags": [text]}}

    assert vars(build("x", node)) == {"name": text, "more": {"tags": [text]}}


def test_the_runner_imports_no_plugin():
    imported = set()
    for path in (REPOSITORY / "runner").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names}

    assert "runner.errors.InputError" in imported
    assert not [name for name in imported if re.match(r"(\.|None\.|runner\.)?plugins\b", name)]
