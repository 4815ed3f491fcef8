import shutil

import pytest

import runner
from tests.support.resume_parts import contents, resume, small
from tests.support.runs import REPOSITORY, Result

LONGER = "trainer.max_steps=8"
LAST, BEST = "checkpoints/step-000000005.ckpt", "checkpoints/best.ckpt"
OTHER_RELEASED = REPOSITORY / "tests/fixtures/release-0.1-with-seed-1.ckpt"


def refusal_of(command, run, source, name):
    """What a resume says when `source` is copied in as `name`. The folder is put back afterwards."""
    target = run.folder / name
    own = target.read_bytes() if target.exists() else None
    (run.folder / ".lock").touch()
    shutil.copy(source, target)
    before = contents(run.folder)
    refusal = resume(command, run, LONGER, code=2).stderr
    assert f"{name} is not this run's checkpoint" in refusal and contents(run.folder) == before
    target.write_bytes(own) if own else target.unlink()
    return refusal


@pytest.mark.slow
def test_a_checkpoint_of_another_run_is_refused(train, command):
    run, twin, other = (train(*small("trainer.max_steps=5", *more)) for more in ([], [], ["seed=1"]))
    assert "with seed=1" in refusal_of(command, run, other.folder / LAST, LAST)
    assert twin.summary["id"] in refusal_of(command, run, twin.folder / LAST, LAST)
    assert "with seed=1" in refusal_of(command, run, other.folder / BEST, BEST)
    assert "an earlier release" in refusal_of(command, run, OTHER_RELEASED, LAST)
    assert "no run has saved it" in refusal_of(command, run, run.folder / "weights.pt", LAST)

    shutil.copy(other.folder / BEST, run.folder / BEST)
    assert "not this run's" in command("evaluate", run.folder, "--weights", "best", code=2).stderr
    with pytest.raises(runner.InputError, match="not this run's"):
        runner.load(run.folder, weights="best")
    shutil.copy(other.folder / "weights.pt", run.folder)
    assert "weights.pt does not hold the weights that the run ended with" in command("evaluate", run.folder).stderr


@pytest.mark.slow
def test_a_checkpoint_from_past_the_runs_end_is_refused(train, command):
    run = train(*small("trainer.max_steps=5"))
    copy = resume(
        command, Result(0, "", "", shutil.copytree(run.folder, run.folder.with_name("copy"))), "trainer.max_steps=9"
    )
    name = "checkpoints/step-000000009.ckpt"
    assert "from step 9, and the run has 8" in refusal_of(command, run, copy.folder / name, name)
