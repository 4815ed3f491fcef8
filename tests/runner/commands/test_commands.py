import json

import pytest
import yaml

from tests.support.user_code.faulty.faults import faulty


def test_help_shows_examples_choices_and_settings(launch):
    text = launch("--help", plain=True).wait().stdout

    for part in ("lockstep strategy=ddp trainer.nodes=3", "lockstep plan", "optimizer: adam, adamw", "seed: 0"):
        assert part in text


def test_info_shows_the_defaults(launch):
    assert "model/cnn" in launch("--info", "defaults", "model=cnn", plain=True).wait().stdout


def test_cfg_shows_a_choice_from_another_folder(command, tmp_path):
    (tmp_path / "more/model").mkdir(parents=True)
    (tmp_path / "more/model/wide.yaml").write_text("defaults: [mlp, _self_]\nhidden: [999]\n")
    shown = yaml.safe_load(command("--config-dir", "more", "--cfg", "job", "--resolve", "model=wide").stdout)

    assert (shown["model"]["hidden"], shown["scaling"]["factor"]) == ([999], 1)
    assert [path.name for path in tmp_path.iterdir()] == ["more"]


def test_plan_deals_out_the_slices_and_writes_nothing(command, tmp_path):
    text = " ".join(command("plan", "strategy=ddp", "trainer.nodes=3").stdout.split())

    assert "global 64 rows, 16 to 24 per replica, 8 per slice" in text
    assert "89% busy. batch.slices=9" in text  # 8 slices in 3 rounds of 3.
    assert "replica 0 slices 0-2 24 rows replica 1 slices 3-5 24 rows replica 2 slices 6-7 16 rows" in text
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_gives_one_fingerprint_per_rate(command, tmp_path):
    swept = ["strategy=ddp", "trainer.nodes=1,3", "optimizer.lr=0.01,0.1"]
    command("-m", *swept, "debug=smoke", "logger=none", "trainer.accelerator=cpu")
    runs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("multirun/*/*/*/summary.json"))]
    prints = [run["fingerprint"] for run in runs]

    assert [(run["replicas"], run["lr"]) for run in runs] == [(1, 0.01), (1, 0.1), (3, 0.01), (3, 0.1)]
    assert prints[:2] == prints[2:]
    assert prints[0] != prints[1]


def test_a_recipe_can_ask_for_a_sweep(command, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/many.yaml").write_text("# @package _global_\nhydra: {mode: MULTIRUN}\n")

    # Only a sweep gets as far as checking the second value.
    assert "batch.size=x is not valid" in command("experiment=many", "batch.size=8,x", code=2).stderr


@pytest.mark.parametrize(
    ("started_as", "typed"),
    [(["/env/bin/lockstep"], "lockstep"), (["__main__.py"], "python -m runner")],
)
def test_a_printed_command_begins_as_the_user_began_theirs(train, monkeypatch, started_as, typed):
    monkeypatch.setattr("sys.argv", started_as)
    fault = faulty("raises", step=2)
    failed = train(*fault, "trainer.checkpoint_every_n_steps=1", code=1)

    assert f"Resume it with: {typed} resume={failed.folder.name}" in failed.stderr
