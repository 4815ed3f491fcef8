"""trainer.keep_checkpoints and resume_step."""

import pytest

from tests.support.runs import ddp, in_this_process

EXPERIMENT = [
    *("model.hidden=[8]", "model.dropout=0.2", "optimizer=adam", "trainer.max_steps=8", "trainer.accelerator=cpu"),
    *("trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=2", "trainer.validate_every_n_steps=2"),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def kept(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.ckpt"))


@pytest.fixture(scope="module")
def old(zygote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    arguments = [*EXPERIMENT, "logger=none", "trainer.keep_checkpoints=all", f"hydra.run.dir={folder}"]
    return in_this_process(arguments, folder).expect(0)


def test_a_new_folder_goes_on_from_an_earlier_step_and_the_old_one_is_untouched(old, command, tmp_path):
    before, folder = contents(old.folder), tmp_path / "new"
    assert kept(old.folder) == [2, 4, 6, 8]

    back = [f"resume={old.folder}", "resume_step=4", *ddp(2), "trainer.keep_checkpoints=1", f"hydra.run.dir={folder}"]
    new = command(*back, folder=folder)

    assert "Resuming from step 4" in new.stdout
    assert (new.fingerprint, new.metrics, new.summary["best"]) == (old.fingerprint, old.metrics, old.summary["best"])
    losses = [[(line["step"], line["train/loss"]) for line in run.records] for run in (old, new)]
    assert losses[0] == losses[1]
    assert new.summary["branched_from"] == {"id": old.summary["id"], "step": 4}
    assert new.summary["id"] != old.summary["id"]
    assert kept(folder) == [8]
    assert "is finished" in command(*back).stdout  # As a restarted job would give it.
    assert "Resuming from step 8" in command(f"resume={folder}", "trainer.max_steps=9").stdout
    assert contents(old.folder) == before


def test_the_new_folder_has_the_usual_name(old, command, tmp_path):
    before = contents(old.folder)
    command(f"resume={old.folder}", "resume_step=6")
    (folder,) = tmp_path.glob("outputs/*/*")
    assert kept(folder) == [6, 8]
    assert contents(old.folder) == before


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("resume={} resume_step=3", "steps 8, 6, 4, 2."),
        ("resume={} resume_step=4 optimizer.lr=1", "holds a different experiment"),
        ("resume={0} resume_step=4 hydra.run.dir={0}", "already holds a run"),
        ("resume_step=4", "needs resume="),
        ("trainer.keep_checkpoints=0", "a whole number from 1, or all"),
    ],
)
def test_a_refusal_changes_nothing(old, command, tmp_path, line, remedy):
    before = contents(old.folder)
    assert remedy in command(*line.format(old.folder).split(), code=2).stderr
    assert contents(old.folder) == before
    assert not list(tmp_path.iterdir())
