"""A made-up secret and a marked row are planted, and then looked for in all that the commands write or send."""

import base64
import json
import os
import stat
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.support.chats import json_lines
from tests.support.stand_ins.clusters import LOCAL_SSH
from tests.support.stand_ins.wandb_server import KEY, Server

TOKEN, PASSWORD, SIGNATURE, MARK = "tok-4f9a1c77e2", "pw-91b3d0aa", "sig-77c0ffee12", "Qx7marked"
LOGIN = base64.b64encode(f"reader:{PASSWORD}".encode()).decode()
MODULE = """
import os
from types import SimpleNamespace

import pytorch_lightning as pl
import torch


class Gated(pl.LightningModule):
    def __init__(self, token, headers, client):
        super().__init__()
        assert token == os.environ["PLANTED"] and headers["auth"] == f"Bearer {token}"
        print("Logging in with", token)
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, rows):
        return self.layer(rows)

    def training_step(self, batch, _):
        if "FAIL" in os.environ:
            raise ValueError(f"{self.hparams.token} was turned down")
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("val/loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))

    test_step = validation_step

    def on_train_start(self):
        self.logger.log_text("settings", ["token"], [[self.hparams.token]])
"""
RECIPE = """
_target_: gated.Gated
token: ${oc.env:PLANTED}
headers: {auth: "Bearer ${model.token}"}
client: {_target_: types.SimpleNamespace, token: "${model.token}"}
"""
SHORT = ["trainer.accelerator=cpu", "trainer.max_steps=2", "batch.size=8", "batch.slices=2"]


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        is_known = self.headers["Authorization"] == f"Basic {LOGIN}" and self.path.endswith(f"?sig={SIGNATURE}")
        return super().send_head() if is_known else self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def own_variables(zygote):
    """The shared zygote keeps the environment of its start, so the processes see only what a run hands them."""
    zygote.warm_up({})
    yield
    forget_credentials()


def forget_credentials():
    """As a new shell has."""
    for name in [name for name in os.environ if name.startswith(("LOCKSTEP_URL_", "LOCKSTEP_SETTING_"))]:
        del os.environ[name]


@pytest.fixture
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "t.csv").write_text("a,b,y\n" + "".join(f"{n / 7},{n % 5 / 3},{'ab'[n % 2]}\n" for n in range(60)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://reader:{PASSWORD}@127.0.0.1:{server.server_port}/t.csv?sig={SIGNATURE}"
        server.shutdown()


@pytest.fixture
def gated(tmp_path, monkeypatch, url):
    (tmp_path / "gated.py").write_text(MODULE)
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/gated.yaml").write_text(RECIPE)
    monkeypatch.setenv("PLANTED", TOKEN)
    variables = ["hydra.job.env_copy=[PLANTED]", "+hydra.job.env_set.no_proxy=127.0.0.1"]
    return ["model=gated", "data=table", f"data.path='{url}'", "data.target=y", *variables, *SHORT]


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    import wandb

    wandb.teardown()
    with Server() as server:
        variables = {"BASE_URL": server.url, "API_KEY": KEY, "MODE": "online", "_DISABLE_STATS": "true"}
        for name, value in (variables | dict.fromkeys(("DATA_DIR", "CACHE_DIR", "CONFIG_DIR"), str(tmp_path))).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        wandb.teardown()


def places(texts, folder, *more):
    """The files, names of files and other pieces that hold any of the texts."""
    pieces = {
        str(path): os.fsencode(path) + (path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")
    }
    pieces |= {f"piece {n}: {one[:2000]}": one if type(one) is bytes else one.encode() for n, one in enumerate(more)}
    return sorted(name for name, content in pieces.items() if any(text.encode() in content for text in texts))


@pytest.mark.slow
@pytest.mark.parametrize("logger", ["wandb", "mlflow", "tensorboard"])
def test_no_secret_and_no_row_reaches_a_logger(command, gated, url, wandb_server, tmp_path, monkeypatch, logger):
    pytest.importorskip(logger)
    chosen = [f"logger={logger}"]
    named = [] if logger == "tensorboard" else ["logger.name='${model.token}'"]
    chats = json_lines(tmp_path / "chats.jsonl", [{"prompt": f"{MARK} {n}?", "completion": MARK} for n in range(40)])
    chat = ["data=conversations", f"data.path={chats}", "model=gpt", "model.width=8", "model.layers=1", *SHORT]
    by_value = ["hydra.sweep.dir=sweep", "hydra.sweep.subdir=${hydra.job.override_dirname}"]
    monkeypatch.setattr(sys, "argv", ["lockstep", *gated])

    said = [
        command(*gated, *chosen, *named, "hydra.run.dir=run"),
        command("resume=run", "trainer.max_steps=3"),
        command("rerun", "run", "hydra.run.dir=again"),
        command("-m", *gated, *chosen, "seed=0,1", "+note=${oc.env:PLANTED}", *by_value),
        command(*gated, *chosen, "+hydra.job.env_set.FAIL=1", "hydra.run.dir=failed", code=1),
        command(*gated, *chosen, f"data.path='{url}0'", "hydra.run.dir=forbidden", code=2),
        command(*chat, *chosen, "hydra.run.dir=chat"),
    ]

    assert "Reproduced" in said[2].stdout and "${oc.env:PLANTED} was turned down" in said[4].stderr
    assert not [one.output for one in said if "logger failed" in one.output]
    assert bool(wandb_server.bodies) == (logger == "wandb")
    assert (
        places([TOKEN, PASSWORD, SIGNATURE, LOGIN], tmp_path, *wandb_server.bodies, *(one.output for one in said)) == []
    )
    samples = tmp_path / "chat/samples.jsonl"
    assert places([MARK], tmp_path, *wandb_server.bodies) == [str(samples), str(chats)]
    assert stat.S_IMODE(samples.stat().st_mode) == 0o600

    command(*chat, *chosen, "logger.log_samples=true", "hydra.run.dir=shared")
    assert len(places([MARK], tmp_path, *wandb_server.bodies)) > 3


@pytest.mark.slow
def test_no_other_command_writes_or_shows_a_secret(command, gated, tmp_path):
    gated = [*gated, "logger=none"]
    said = [command(*gated, f"seed={seed}", f"hydra.run.dir=run{seed}") for seed in (0, 1)]
    said += [
        command("plan", *gated),
        command("doctor", *gated),
        command("verify", *gated, "strategy=ddp", "trainer.devices=2"),
        command("evaluate", "run0", "--json", "scores.json", "--predictions", "rows.csv"),
        command("export", "run0", "exported", code=None),
        command("runs", "--json", "runs.json", "--csv", "runs.csv"),
        command("compare", "run0", "run1", "--html", "page.html", "--json", "compared.json", code=None),
    ]

    assert places([TOKEN, PASSWORD, SIGNATURE, LOGIN], tmp_path, *(one.output for one in said)) == []
    saved = torch.load(tmp_path / "run0/checkpoints/best.ckpt", weights_only=True)["hyper_parameters"]
    assert (saved["token"], saved["headers"]) == ("${oc.env:PLANTED}", {"auth": "Bearer ${oc.env:PLANTED}"})


def test_a_resume_reads_secrets_anew(train, command, gated, url, monkeypatch):
    unbroken, run = train(*gated, "trainer.max_steps=4"), train(*gated)
    longer = [f"resume={run.folder}", "trainer.max_steps=4"]
    forget_credentials()
    monkeypatch.setenv("PLANTED", "a-renewed-token")
    refusal = command(*longer, code=2).stderr
    assert "LOCKSTEP_URL_" in refusal and "give data.path again" in refusal
    monkeypatch.delenv("PLANTED")
    assert "Set PLANTED" in command(*longer, f"data.path='{url}'", code=2).stderr
    monkeypatch.setenv("PLANTED", "a-renewed-token")

    command(*longer, f"data.path='{url}'")

    assert (run.fingerprint, run.summary["exact"]) == (unbroken.fingerprint, True)


def test_numbers_switches_choices_and_paths_are_stored_as_they_are(train, command, tmp_path, monkeypatch):
    given = {"optimizer.lr": "1e-2", "batch.shuffle": "false", "parity": "exact", "+place": str(tmp_path / "new")}
    with monkeypatch.context() as shell:
        for number, text in enumerate(given.values()):
            shell.setenv(f"GIVEN{number}", text)
        run = train(*SHORT, *(f"{key}=${{oc.env:GIVEN{number}}}" for number, key in enumerate(given)))
    typed = train(*SHORT, *(f"{key}={text}" for key, text in given.items()))

    assert (run.config, run.summary["experiment_hash"]) == (typed.config, typed.summary["experiment_hash"])
    command(f"resume={run.folder}", "trainer.max_steps=3")


def test_text_that_may_decide_the_result_is_not_changed_in_silence(train, command, monkeypatch):
    loss = "+task.loss.reduction=${oc.env:REDUCTION}"
    monkeypatch.setenv("REDUCTION", "mean")
    run = train(*SHORT, loss)
    monkeypatch.setenv("REDUCTION", "sum")
    assert train(*SHORT, loss).summary["experiment_hash"] != run.summary["experiment_hash"]

    command(f"resume={run.folder}", "trainer.max_steps=3")

    assert any("REDUCTION" in reason for reason in run.summary["inexact_because"]) and not run.summary["exact"]


def test_text_that_a_resolver_makes_from_a_secret_is_made_anew(train, command, tmp_path, monkeypatch):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/resolvers.py").write_text(
        "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('shout', str.upper)"
    )
    monkeypatch.setenv("PLANTED", TOKEN)
    run = train(*SHORT, "+token=${oc.env:PLANTED}", "+header='${shout:${token}}'")
    forget_credentials()

    command(f"resume={run.folder}", "trainer.max_steps=3")

    assert os.environ["LOCKSTEP_SETTING_HEADER"] == TOKEN.upper() and places([TOKEN, TOKEN.upper()], tmp_path) == []


@pytest.mark.slow
def test_a_disabled_logger_stays_disabled(train, command, wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = train(*SHORT, "logger=wandb")
    monkeypatch.delenv("WANDB_MODE")
    sys.modules["wandb"].teardown()

    command("rerun", run.folder, "hydra.run.dir=again")
    command("rerun", "again", "logger=wandb", "hydra.run.dir=third")
    command(f"resume={run.folder}", "trainer.max_steps=3")
    assert wandb_server.requests == []
    command("rerun", run.folder, "logger.mode=online", "hydra.run.dir=shared")
    assert len(wandb_server.runs) == 1


@pytest.mark.slow
def test_ssh_takes_the_variables_to_the_hosts(train, gated, tmp_path):
    hosts = ["cluster=ssh", "cluster.hosts=[a]", f"cluster.command=[env,-uPLANTED,sh,{LOCAL_SSH}]"]
    run = train(*gated, *hosts)
    assert "Logging in with ${oc.env:PLANTED}" in run.stdout and places([TOKEN, PASSWORD], tmp_path, run.output) == []


def test_a_run_that_stored_its_secrets_keeps_them_and_does_not_pass_them_on(train, command, gated, url):
    run = train(*gated, f"model.token={TOKEN}")
    stored, summary = run.config["data"]["path"], run.summary
    summary["overrides"].remove(f"model.token={TOKEN}")
    summary["interpolations"]["model.token"] = "${oc.env:PLANTED}"
    (run.folder / "summary.json").write_text(json.dumps(summary))
    for file in (run.folder / "config.yaml", run.folder / "summary.json"):  # As release 0.2 wrote them.
        file.write_text(file.read_text().replace(stored, url))

    assert "Reproduced" in command("rerun", run.folder, "hydra.run.dir=again").stdout
    assert places([TOKEN, PASSWORD, SIGNATURE], run.folder.with_name("again")) == []

    for steps in (3, 4):
        forget_credentials()
        command(f"resume={run.folder}", f"trainer.max_steps={steps}")

    assert run.config["data"]["path"] == url
