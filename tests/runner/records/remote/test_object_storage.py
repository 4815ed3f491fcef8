"""Runs at s3:// URLs, against a real server on loopback."""

import io
import json
import os
import shutil
import threading
from contextlib import closing

import pytest
import torch

import runner
from benchmarks.storage.bucket import serving
from runner.config.places import working_path
from runner.launch.local.spawner import Spawner
from runner.records.remote import lease
from runner.records.remote.fetching import fetched_weights
from runner.records.remote.mirror import Mirror
from tests.support.runs import DEADLINE, ddp, in_this_process, wait_until

EXPERIMENT = [
    *("model.hidden=[8]", "model.dropout=0.2", "optimizer=adam", "batch.slices=4", "trainer.max_steps=8"),
    *("trainer.log_every_n_steps=1", "trainer.checkpoint_every_n_steps=2", "trainer.accelerator=cpu", "logger=none"),
]
FSDP = ["strategy=fsdp", "trainer.devices=2"]
TWO_FITS = """
import pytorch_lightning as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, rows):
        return (self.layer(rows) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

pl.seed_everything(1)
model, rows = Model(), torch.utils.data.DataLoader(torch.randn(64, 3), batch_size=16)
for _ in range(2):
    pl.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False).fit(model, rows)
"""


@pytest.fixture(scope="module")
def server(zygote):
    """With a zygote of its own, whose processes know the server."""
    with serving() as bucket, pytest.MonkeyPatch.context() as patch:
        for name, value in bucket.environment.items():
            patch.setenv(name, value)
        with closing(Spawner()) as spawner, spawner.following():
            yield bucket


@pytest.fixture(scope="module")
def unbroken(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return in_this_process([*EXPERIMENT, f"hydra.run.dir={folder}"], folder).expect(0)


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "disk"))
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.5)
    yield server
    server.refuses = lambda *_: False
    faults, server.faults = server.faults, []
    assert not faults


def lose_the_disk():
    shutil.rmtree(os.environ["LOCKSTEP_CACHE"])


def assert_unbroken(objects, unbroken):
    summary, history = json.loads(objects["summary.json"]), list(map(json.loads, objects["metrics.jsonl"].splitlines()))
    assert (summary["status"], summary["fingerprint"]) == ("finished", unbroken.fingerprint)
    losses = [[(line["step"], line["train/loss"]) for line in lines] for lines in (history, unbroken.records)]
    assert losses[0] == losses[1]
    weights = torch.load(io.BytesIO(objects["weights.pt"]), weights_only=True)
    torch.testing.assert_close(weights, unbroken.weights, rtol=0, atol=0)
    assert ".writer" not in objects


def test_every_command_takes_a_url_and_fetches_only_what_it_needs(bucket, command, unbroken, tmp_path):
    printed = command(*EXPERIMENT, "hydra.run.dir=s3://runs/whole").output
    assert "s3://runs/whole" in printed
    objects = bucket.objects("whole")
    assert "made-up" not in printed + str(objects)
    assert_unbroken(objects, unbroken)
    local = {str(path.relative_to(unbroken.folder)) for path in unbroken.folder.rglob("*") if path.is_file()}
    assert objects.keys() - {"code.diff"} == local - {".lock", "code.diff"}
    assert [path.name for path in tmp_path.iterdir()] == ["disk"]
    assert not list(tmp_path.rglob("*.ckpt"))

    lose_the_disk()
    bucket.requests.clear()
    assert "s3://runs/whole" in command("runs", "s3://runs").stdout
    assert unbroken.fingerprint in command("compare", "s3://runs/whole", unbroken.folder).stdout
    assert not [key for _, key in bucket.requests if key.endswith((".pt", ".ckpt"))]
    assert "already holds a run" in command(*EXPERIMENT, "hydra.run.dir=s3://runs/whole", code=2).stderr
    assert "is finished" in command("resume=s3://runs/whole").stdout
    command("evaluate", "s3://runs/whole", "--weights", "last")
    torch.testing.assert_close(runner.load("s3://runs/whole").state_dict(), unbroken.weights, rtol=0, atol=0)
    folder = tmp_path / "tuned"
    tuned = command(*EXPERIMENT, "init_from=s3://runs/whole", f"hydra.run.dir={folder}", folder=folder)
    assert tuned.summary["init_fingerprint"] == unbroken.fingerprint
    assert bucket.objects("whole") == objects


def cut_off(bucket, command, arguments, is_refused):
    """Run until such an upload fails, end as after a second Ctrl-C, and lose the disk."""
    flush, refused = Mirror.flush, []
    bucket.refuses = lambda method, key: method == "PUT" and is_refused(key) and not refused.append(key)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mirror, "flush", lambda mirror, *_: flush(mirror, lambda: bool(refused)))
        command(*arguments, code=1)
    for thread in threading.enumerate():
        if thread.name == "mirror":
            thread.join(DEADLINE)
    lose_the_disk()
    bucket.refuses = lambda *_: False


def test_a_job_with_an_empty_disk_goes_on_from_the_bucket_on_another_layout(bucket, command, unbroken):
    arguments = [*EXPERIMENT, "trainer.keep_checkpoints=all", "hydra.run.dir=s3://runs/cut"]
    cut_off(bucket, command, [*arguments, *FSDP], lambda key: key.endswith("step-000000006.ckpt"))

    assert "Resuming from step 4" in command(*arguments, *ddp(2)).stdout
    assert_unbroken(objects := bucket.objects("cut"), unbroken)
    assert sum(key.startswith("checkpoints/step-") for key in objects) == 4


def test_a_run_that_was_cut_off_between_its_config_and_its_summary_begins_again(bucket, command, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{row / 7},{row / 3}\n" for row in range(200)))
    table = [*EXPERIMENT, "data=table", "data.path=rows.csv", "data.target=y", "hydra.run.dir=s3://runs/early"]
    cut_off(
        bucket, command, table, lambda key: key.endswith("summary.json") and "summary.json" in bucket.objects("early")
    )

    assert "a different experiment" in command(*table, "seed=1", code=2).stderr
    command(*table)
    assert json.loads(bucket.objects("early")["summary.json"])["choices"]["task"] == "regression"


def test_a_script_goes_on_in_its_second_fit_from_an_empty_disk(bucket, command, tmp_path):
    (tmp_path / "train.py").write_text(TWO_FITS)
    script = ["logger=none", "trainer.checkpoint_every_n_steps=2", "--", "train.py"]
    command("hydra.run.dir=local", *script)
    script.insert(0, "hydra.run.dir=s3://runs/script")
    cut_off(bucket, command, script, lambda key: key.endswith("fit-2/checkpoints/step-000000008.ckpt"))

    assert "Resuming from step 6" in command(*script).stdout
    objects, summaries = bucket.objects("script"), list((tmp_path / "local").rglob("summary.json"))
    assert len(summaries) > 1
    for path in summaries:
        stored = json.loads(objects[str(path.relative_to(tmp_path / "local"))])
        assert (stored["status"], stored["fingerprint"]) == ("finished", json.loads(path.read_text())["fingerprint"])
    assert "already holds a run" in command(*script, code=2).stderr


def test_a_store_that_fails_for_a_while_does_not_stop_training(bucket, command, unbroken):
    weights = working_path("s3://runs/outage", "") / "weights.pt"
    bucket.refuses = lambda _, key: key.endswith("config.yaml") and not weights.exists()

    assert "is tried again" in command(*EXPERIMENT, "hydra.run.dir=s3://runs/outage").stderr
    assert_unbroken(bucket.objects("outage"), unbroken)


def test_a_failed_last_upload_is_no_success_and_can_be_made_up_for(bucket, command, unbroken):
    bucket.refuses = lambda _, key: key.endswith("weights.pt")
    failed = command(*EXPERIMENT, "hydra.run.dir=s3://runs/last", "trainer.timeout=10", code=1)
    assert f"The run is kept in {working_path('s3://runs/last', '')}" in failed.stderr
    assert unbroken.fingerprint not in failed.stdout
    assert json.loads(bucket.objects("last")["summary.json"])["status"] == "running"

    bucket.refuses = lambda *_: False
    command("runs", "s3://runs/last")
    assert fetched_weights("s3://runs/last", "init_from", "weights.pt").joinpath("weights.pt").exists()
    with pytest.MonkeyPatch.context() as patch:  # Another host's command takes the lease, and writes nothing.
        patch.setenv("LOCKSTEP_CACHE", os.environ["LOCKSTEP_CACHE"] + "-of-another-host")
        Mirror(working_path("s3://runs/last", ""), timeout=10, warn=print).close()
    assert "is finished" in command("resume=s3://runs/last").stdout
    assert_unbroken(bucket.objects("last"), unbroken)


def test_a_second_run_is_refused_and_a_deleted_one_keeps_its_work(bucket, command, launch, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 60)
    endless = [*EXPERIMENT, "trainer.max_steps=100000", "hydra.run.dir=s3://runs/one"]
    endless += ["+callbacks.pause={_target_: benchmarks.peers.pause.Pause, seconds: 0.2}"]
    first = launch(*endless, plain=True)
    wait_until(lambda: first.process.poll() or any(key.endswith(".ckpt") for key in bucket.objects("one")))

    assert "Another process is writing to s3://runs/one" in command(*endless, code=2).stderr
    monkeypatch.setenv("LOCKSTEP_CACHE", os.environ["LOCKSTEP_CACHE"] + "-of-another-host")
    for second in (endless, ["resume=s3://runs/one"]):
        assert "Another run is writing to s3://runs/one" in command(*second, code=2).stderr
    assert first.process.poll() is None

    bucket.refuses = lambda method, _: method == "PUT"
    bucket.delete("one")
    output = first.wait(1).output
    assert "Traceback" not in output
    (kept,) = tmp_path.glob("disk/*/unsent/*")
    assert str(kept) in output
    assert list(kept.glob("checkpoints/step-*.ckpt"))


def test_a_sweep_at_a_url_is_continued_from_an_empty_disk(bucket, command, unbroken):
    sweep = ["-m", *EXPERIMENT, "hydra.sweep.dir=s3://runs/sweep"]
    command(*sweep, "seed=1")
    before = bucket.objects("sweep/0")
    lose_the_disk()

    command(*sweep, "seed=0,1")
    assert bucket.objects("sweep/0") == before
    assert_unbroken(bucket.objects("sweep/1"), unbroken)
    table = bucket.objects("sweep")["sweep.csv"].decode()
    assert len(table.splitlines()) == 3
    assert os.environ["LOCKSTEP_CACHE"] not in table


def test_resume_step_goes_from_one_url_to_another(bucket, command, unbroken):
    command(*EXPERIMENT, *FSDP, "trainer.keep_checkpoints=3", "hydra.run.dir=s3://runs/old")
    old = bucket.objects("old")
    assert sum(key.startswith("checkpoints/step-") for key in old) == 3
    lose_the_disk()

    back = ["resume=s3://runs/old", "strategy=single", "trainer.devices=1", "hydra.run.dir=s3://runs/new"]
    assert "steps 8, 6, 4." in command(*back, "resume_step=2", code=2).stderr
    assert "Resuming from step 4" in command(*back, "resume_step=4").stdout
    assert_unbroken(bucket.objects("new"), unbroken)
    assert bucket.objects("old") == old


def test_a_refused_run_leaves_the_bucket_as_it_was(bucket, command):
    command(*EXPERIMENT, "init_from=s3://runs/nothing.pt", "hydra.run.dir=s3://runs/refused", code=2)
    assert ("PUT", "refused/summary.json") in bucket.requests
    assert not bucket.objects("refused")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("hydra.run.dir=s3://no-such-bucket/run", "s3://no-such-bucket/run cannot be reached"),
        ("hydra.run.dir=unknown://runs/run", "unknown://runs/run cannot be reached"),
        ("hydra.run.dir=s3://runs/a/../b", "takes a plain URL"),
        ("hydra.run.dir=s3://id:made-up-key@runs/a", "Give credentials in the environment"),
        ("resume=s3://runs/nothing", "is not a run folder"),
    ],
)
def test_a_bad_url_is_refused(bucket, command, line, remedy):
    refusal = command(line, code=2).output
    assert remedy in refusal
    assert "made-up-key" not in refusal
