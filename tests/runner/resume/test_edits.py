import pytest
import yaml

from runner.config.composition.compose import Composer
from runner.config.identity import fixed_settings
from runner.errors import InputError
from runner.migrations.settings import ADDED
from runner.resume.stored import resumed_job
from tests.support.resume_parts import contents, edit_config, released_run, resume, small, steps

LONGER = "trainer.max_steps=8"
EDITS = {
    "optimizer.lr": 0.5,
    "seed": 1,
    "batch.size": 8,
    "batch.slices": 1,
    "batch.shuffle": False,
    "parity": "fast",
    "init_from": "elsewhere",
    "trainer.threads": 2,
    "trainer.compile": True,
    "trainer.gradient_clip_val": 1.0,
    "trainer.matmul_precision": "high",
    "trainer.max_steps": 4,
}


def test_an_edited_config_is_refused_by_its_key(train, command):
    run = train(*small("trainer.max_steps=5"))
    path = run.folder / "config.yaml"
    (run.folder / ".lock").touch()
    whole = path.read_bytes()
    for key, value in EDITS.items():
        edit_config(run.folder, key, value)
        before = contents(run.folder)
        refusal = resume(command, run, LONGER, code=2).stderr
        named = [line for line in refusal.splitlines() if line.startswith("  ")]
        assert "has been edited" in refusal and key in named[0], refusal
        assert len(named) == 1 or key == "parity", refusal  # That also decides whether the threads count.
        assert contents(run.folder) == before
        path.write_bytes(whole)

    edit_config(run.folder, "trainer.timeout", 200.0)
    edit_config(run.folder, "trainer.max_steps", 8)
    assert steps(resume(command, run)) == list(range(1, 9))


@pytest.mark.slow
def test_a_released_run_keeps_its_hash_and_has_its_settings_from_then_on(command):
    run = released_run()
    (run.folder / ".hydra/config.yaml").unlink()
    edit_config(run.folder, "seed", 1)
    assert "has been edited" in resume(command, run, LONGER, code=2).stderr
    edit_config(run.folder, "seed", 0)
    first = run.summary["experiment_hash"]
    (run.folder / "summary.json").write_text((run.folder / "summary.json").read_text().replace("finished", "running"))
    assert resume(command, run).summary["experiment_hash"] == first
    resume(command, run, LONGER)
    edit_config(run.folder, "seed", 1)
    assert "seed was 0, and is 1" in resume(command, run, "trainer.max_steps=9", code=2).stderr
    assert "has been edited, in seed" in command("evaluate", run.folder).stderr


@pytest.mark.slow
def test_values_that_json_changes_are_no_edit(train, command):
    run = train(*small("trainer.max_steps=1", "+own={limit:.inf,also:inf,rate:1e-9,nested:[{1:a}],empty:{}}"))
    assert resume(command, run, "trainer.max_steps=2").summary["steps"] == 2


def test_every_setting_that_the_release_lacked_is_layout_or_keeps_its_behaviour(command):
    """A new default that fails here belongs in ADDED, or in LAYOUT_KEYS."""
    released = yaml.safe_load((released_run().folder / "config.yaml").read_text())
    composer = Composer()
    today = composer.job(composer.compose(["model=linear", "trainer.accelerator=cpu"])).config
    today["batch"] |= {"slicing": "step", "collate": "slices"}  # As the run itself settles them.
    assert fixed_settings(today).keys() == fixed_settings(released).keys()


def test_a_missing_key_takes_its_released_value_and_not_todays_default(command, monkeypatch):
    run = released_run()
    monkeypatch.setitem(ADDED, "trainer.channels_last", True)  # As if the default had changed since.
    assert resumed_job(Composer(), str(run.folder), [])[1].config["trainer"]["channels_last"] is True
    with pytest.raises(InputError, match="channels_last was true, and would be false"):
        resumed_job(Composer(), str(run.folder), ["trainer.channels_last=false"])


def test_a_deleted_line_is_refused(command):
    run = released_run()
    config = run.config
    del config["optimizer"]["lr"]
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    assert "optimizer.lr" in resume(command, run, LONGER, code=2).stderr
