"""Exporting models that have no format of their own. tests/plugins/models/test_lora.py has the others."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from runner.engine.device.digests import fingerprint
from tests.support.resume_parts import contents, released_run
from tests.support.runs import REPOSITORY
from tests.support.user_code.lightning_code.lightning_parts import Full, Points
from tests.support.user_code.parts import own

RELEASED = REPOSITORY / "tests/fixtures/guessed-charsets"


def with_weights(state):
    """A finished run whose model's code is gone."""
    folder = Path(shutil.copytree(RELEASED, "run"))
    torch.save(state, folder / "weights.pt")
    summary, config = json.loads((folder / "summary.json").read_text()), (folder / "config.yaml").read_text()
    (folder / "summary.json").write_text(json.dumps({**summary, "fingerprint": fingerprint(state)}))
    (folder / "config.yaml").write_text(yaml.safe_dump({**yaml.safe_load(config), "model": {"_target_": "gone.Net"}}))
    return folder


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0)


def test_a_released_run_gives_its_weights(command):
    Path("out").mkdir()
    Path("usual").touch()
    command("export", RELEASED, "out")

    assert_equal(load_file("out/model.safetensors"), torch.load(RELEASED / "weights.pt", weights_only=True))
    assert list(contents(Path("out"))) == ["model.safetensors"]
    assert Path("out/model.safetensors").stat().st_mode == Path("usual").stat().st_mode


def test_a_regression_is_exported_with_the_way_back_to_its_units(command):
    shutil.copytree(RELEASED, "run")
    Path("run/encoding.json").write_text(json.dumps({"target": {"mean": 250.5, "scale": 12.25}}))

    assert "multiply it by 12.25 and add 250.5" in " ".join(command("export", "run", "out").stderr.split())


def test_a_checkpoint_gives_the_models_own_names(command):
    run = released_run()
    command("export", run.folder, "a/b", "--weights", "best")
    saved = torch.load(run.folder / "checkpoints/best.ckpt", weights_only=True)["state_dict"]

    assert_equal({f"model.{name}": one for name, one in load_file("a/b/model.safetensors").items()}, saved)


def test_tied_weights_views_and_other_state_all_arrive(command):
    matrix = torch.arange(6.0).reshape(2, 3)
    dense = {"tied": matrix, "again": matrix, "turned": matrix.T, "row": matrix[1], "count": torch.tensor(3)}
    others = {"_extra_state": {"seen": 3}, "complex": matrix.to(torch.complex128)}
    done = command("export", with_weights(dense | others), "out")

    assert_equal(load_file("out/model.safetensors"), dense)
    assert_equal(torch.load("out/other_state.pt", weights_only=True), others)
    assert "gone.Net cannot be imported" in done.stderr and "_extra_state" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "full"], "not an empty folder"),
        (["run", "full/notes"], "not an empty folder"),
        (["run", "run"], "not an empty folder"),
        (["run", "full/notes/below"], "cannot be written"),
        (["run", "new/out", "--merge"], "nothing to merge"),
        (["swapped", "new/out"], "Restore the run's own file"),
        (["full", "new/out"], "full"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(command, tmp_path, arguments, message):
    shutil.copytree(RELEASED, "run")
    torch.save({"weight": torch.ones(1)}, Path(shutil.copytree(RELEASED, "swapped"), "weights.pt"))
    Path("full").mkdir()
    Path("full/notes").write_text("mine")
    before = contents(tmp_path)

    assert message in command("export", *arguments, code=2).stderr
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_lightning_module_loads_its_export(train, command):
    run = train(own("model", Full), own("data", Points), "trainer.precision=64", "batch.size=16", "trainer.max_steps=2")
    command("export", run.folder, "out")
    module = Full()
    module.setup("fit")
    module.double()
    module.load_state_dict(load_file("out/model.safetensors"))

    assert fingerprint(module.state_dict()) == run.fingerprint
