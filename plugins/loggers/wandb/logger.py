"""One Weights & Biases run per job, written by the job's supervisor.

This module loads while the config is checked, so the slow import of wandb waits for the logger's own thread.
"""

import fnmatch
import json
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, TypeVar

from runner.contracts import ClientInfo, Config, RunInfo
from runner.errors import first_line
from runner.files import ours, write_text
from runner.internals.wandb import release_run_id, service_errors
from runner.text import shown_path

from ..common import SAMPLES_KEY, as_html, best_score, read_json
from . import charts, naming, privacy, session, values

CONNECT_SECONDS = 20
RELEASE_SECONDS = 5
UPLOAD_SECONDS = 30
WEIGHTS_UPLOAD_SECONDS = 90
USERS_SUMMARY = "wandb/users-summary.json"
CREDENTIALS = re.compile(r"://.*[@?]")
FACTS = ("status", "fingerprint", "exact", "steps", "replicas", "global_batch")
CALLS = {
    name: attrgetter(name)
    for name in ("log", "define_metric", "alert", "save", "config.update", "summary.update", "__setattr__")
}

T = TypeVar("T")


class Wandb:
    def __init__(
        self,
        project: str | None,
        entity: str | None,
        name: str | None,
        group: str | None,
        tags: Sequence[str],
        mode: str | None,
        log_weights: bool,
    ) -> None:
        self._configured = naming.configured(project, entity, name, group, tags)
        self.mode, self.log_weights = mode, log_weights
        self._why_private = ""
        self._steps = range(0)
        """From the first to the last step that this start has logged."""
        self._aggregated: dict[str, Config] = {}
        """The arguments of each `define_metric` that has a summary, by its name or glob."""
        self._users_summary: set[str] = set()
        """The entries of wandb's summary that follow from the user's calls, and that the final metrics leave alone."""
        self._received: IO[str] | None = None
        """The user's calls to an offline run, in case its folder must be written again."""

    def for_another_host(self) -> Config:
        mode = self.mode or privacy.asked()
        return {"mode": mode} if mode else {}

    def for_a_rerun(self, folder: Path) -> Config:
        mode = self.mode or privacy.stored(folder)
        return {"mode": mode} if mode and privacy.asked() != "disabled" else {}

    def client(self, run: RunInfo) -> ClientInfo:
        attributes = naming.foreseen(run, self._configured) | {"dir": str(run.folder)}
        return ClientInfo(f"{__package__}.client.WandbClient", "WandbLogger", attributes)

    def open(self, run: RunInfo) -> None:
        self._info = run
        if self._choose_mode(may_overtake=self.mode == "online") != "disabled":
            self._connect()
            self._surviving(self._prepare)

    def log(self, record: Config) -> None:
        if self.mode != "disabled":
            self._surviving(lambda: self._log(record))
            self._steps = range(min(self._steps.start or record["step"], record["step"]), record["step"] + 1)

    def _log(self, record: Config) -> None:
        for glob, named in self._aggregated.items():
            # wandb applies only one of the globs that match a name, and ours matches all.
            for name in fnmatch.filter(record.keys() - self._users_summary, glob):
                self._run.define_metric(**{"step_metric": "step", **named, "name": name})
                self._users_summary.add(name)
        self._run.log(record)

    def log_samples(self, step: int, samples: Sequence[Config]) -> None:
        """Log samples as HTML. A table would be an artifact, for which wandb waits for the server."""
        if self.mode != "disabled":
            import wandb

            page = as_html(samples)
            self._surviving(lambda: self._run.log({"step": step, SAMPLES_KEY: wandb.Html(page, data_is_not_path=True)}))

    def receive(self, message: Any, step: int) -> None:
        if self.mode == "disabled":
            return
        self._surviving(lambda: self._obey(message, step))
        if not self._is_online:
            self._received = self._received or tempfile.TemporaryFile("w+", dir=self._info.folder)  # noqa: SIM115
            self._received.write(json.dumps([message, step]) + "\n")

    def _obey(self, message: Any, step: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            method, arguments, named = (values.decode(part, folder) for part in message)
            if method == "log":
                arguments[0]["step"] = step
            CALLS[method](self._run)(*arguments, **named)
        if method == "define_metric" and named.get("summary"):
            self._aggregated[named.get("name") or arguments[0]] = named
        elif method == "summary.update":
            self._users_summary.update(arguments[0])

    def close(self, summary: Config) -> str | None:
        with ExitStack() as stack:
            if self._received:
                stack.enter_context(self._received)
            if self.mode == "disabled":
                return f"wandb was disabled{self._why_private}." if self._why_private else None
            return self._surviving(lambda: self._close(summary))

    def publish_table(self, run: RunInfo, header: list[str], rows: list[list[Any]]) -> str | None:
        self._info = replace(run, resumed=True)
        if self._choose_mode(may_overtake=False) == "disabled":
            return None
        summary = json.loads((run.folder / "summary.json").read_text(encoding="utf-8"))
        time.sleep(1)  # The job may have only just ended, and wandb's service is slow to let go of its id.
        self._connect()
        try:
            if self.mode == "offline":
                self._summarise(summary)  # Offline nothing is read back, so this folder repeats the summary.
                if users_summary := read_json(run.folder / USERS_SUMMARY):
                    self._run.summary.update(users_summary)
                self._log_charts(summary)
            self._run.log({"sweep": charts.sweep_table(header, rows)})
        finally:
            farewell = self._finish(summary, "the sweep's table")
        return farewell

    def _choose_mode(self, may_overtake: bool) -> str:
        """Choose wandb's mode. Unless `may_overtake`, stay offline while an earlier part awaits its upload."""
        self.mode = self.mode or self._users_mode()
        privacy.store(self._info.folder, self.mode)
        if self._is_online and not may_overtake and self._unsynced():
            self._go_offline("an earlier part of the run has not been uploaded")
        elif self._is_online and (reason := session.obstacle(session.current().settings.base_url)):
            self._go_offline(reason)
        return self.mode

    def _users_mode(self) -> str:
        asked, stored = privacy.asked(self._info.folder), privacy.stored(self._info.folder)
        if stored and asked not in (stored, "disabled"):
            self._why_private = " (as when the run last started; logger.mode=online changes that)"
            return stored
        if asked:
            return asked
        users = session.current().settings
        return privacy.mode_of(users) or str(users.mode)

    @property
    def _is_online(self) -> bool:
        return self.mode not in privacy.MODES

    def _go_offline(self, reason: str) -> None:
        self.mode, self._why_private = "offline", f" ({reason})"

    def _unsynced(self) -> list[Path]:
        """The run's offline folders that `wandb sync` has not marked, oldest first."""
        files = sorted(self._info.folder.glob("wandb/offline-run-*/*.wandb"))
        return [file.parent for file in files if not file.with_suffix(".wandb.synced").exists()]

    def _prepare(self) -> None:
        # wandb's own step cannot go back, as a resumed run's does. Ours is an axis like any other.
        for axis in ("step", "samples", "seconds"):
            self._run.define_metric(axis)
        self._run.define_metric("*", step_metric="step")
        # An agent's parameter, such as model=cnn, takes the place of the group's settings.
        for group, node in self._info.config.items():
            if isinstance(node, dict) and isinstance(self._run.config.get(group), str):
                self._run.config.update({f"{group}.{key}": value for key, value in node.items()}, allow_val_change=True)
        if self._info.resumed:  # It has the summary of its last end.
            self._run.summary.update({"status": "running", "fingerprint": None})
            del self._run.summary["error"]

    def _connect(self) -> None:
        import wandb

        self._session = session.current()
        self._names = naming.names(self._info, self._configured, self._session.settings)
        try:
            self._run = self._init()
        except service_errors():  # It died between two jobs.
            session.drop(self._session)
            self._session = session.current()
            self._run = self._init()
        except (wandb.Error, TimeoutError) as error:
            if not self._is_online:
                raise
            self._go_offline(first_line(error))
            self._run = self._init_again()
        naming.store(self._info, self._run.settings)

    def _init_again(self) -> Any:
        """Retry a failed start. wandb's service still holds the run id, and takes a moment to release it."""
        release_run_id(self._session, self._names["run_id"])
        for _ in range(RELEASE_SECONDS):
            time.sleep(1)
            with suppress(Exception):  # The last try below reports it.
                return self._init()
        return self._init()

    def _init(self) -> Any:
        import wandb

        run = self._info
        defaults: Config = {"silent": True, "console": "off", "init_timeout": CONNECT_SECONDS, "disable_git": True}
        if self._is_online:
            seconds = WEIGHTS_UPLOAD_SECONDS if self.log_weights else UPLOAD_SECONDS
            defaults |= {"finish_timeout": seconds, "finish_timeout_raises": True}
        settings = {key: value for key, value in defaults.items() if key not in self._session.settings.model_fields_set}
        if any(CREDENTIALS.search(word) for word in sys.argv):  # wandb's metadata has the command as it was typed.
            settings["x_disable_meta"] = True
        with session.without(naming.OF_ONE_RUN if run.resumed or run.sweep else ()):
            return wandb.init(
                config={**run.config, **run.extra},
                dir=run.folder,
                mode=self.mode,  # type: ignore[arg-type]
                # Offline too: `wandb sync` then numbers this part's rows on from those that the server has.
                resume="allow" if run.resumed else None,
                reinit="create_new",
                settings=wandb.Settings(**settings, **self._names),
            )

    def _surviving(self, call: Callable[[], T]) -> T:
        """Call wandb, and reconnect if its service has died, as when a scheduler sends SIGTERM to every process."""
        try:
            return call()
        except service_errors():
            session.drop(self._session)
        cut_short, was_online = Path(self._run.dir).parent, self._is_online
        self._info = replace(self._info, resumed=True)
        self._connect()
        self._prepare()
        self._users_summary.clear()
        if not was_online:
            shutil.rmtree(cut_short)  # The new folder repeats all of it.
        if self._received:
            self._received.seek(0)
            for line in self._received:
                self._obey(*json.loads(line))
        uploaded = self._run.summary.get("step", 0) if self._is_online else 0
        for record in _records(self._info.folder):
            # The server's step may be that of an earlier start, which went further than its checkpoint.
            if record["step"] in self._steps and not (uploaded in self._steps and record["step"] <= uploaded):
                self._log(record)
        return call()

    def _close(self, summary: Config) -> str | None:
        import wandb

        why_left_out = None
        try:
            self._summarise(summary)
            if self._info.sweep and not self._is_online and self._users_summary:  # For the folder of the sweep's table.
                found = {name: self._run.summary.get(name) for name in self._users_summary}
                write_text(ours(self._info.folder / USERS_SUMMARY), json.dumps(found, default=dict))
            # Online, a chart or an artifact cannot be queued: wandb waits for the server.
            if self._is_online and not session.answers(self._run.settings.base_url):
                why_left_out = "the server did not answer"
            else:
                self._log_charts(summary)
                self._log_weights(summary)
        except wandb.Error as error:
            why_left_out = first_line(error)
        finally:
            farewell = self._finish(summary, "the run")
        if why_left_out:
            return f"wandb may lack the confusion matrix and any weights ({why_left_out}).\n{farewell or ''}".strip()
        return farewell

    def _summarise(self, summary: Config) -> None:
        metrics = (summary["metrics"] | best_score(summary)).items()
        scalars = {
            name: value for name, value in metrics if not (isinstance(value, list) or name in self._users_summary)
        }
        self._run.summary.update({**{key: summary[key] for key in (*FACTS, "error") if key in summary}, **scalars})

    def _log_weights(self, summary: Config) -> None:
        import wandb

        if self.log_weights and summary["status"] == "finished":
            facts = {key: summary[key] for key in ("fingerprint", "experiment_hash", "steps")}
            artifact = wandb.Artifact(f"weights-{self._info.id}", type="model", metadata=facts)
            artifact.add_file(str(self._info.folder / "weights.pt"))
            self._run.log_artifact(artifact)

    def _log_charts(self, summary: Config) -> None:
        if found := charts.confusion_charts(summary):
            self._run.log(found)

    def _finish(self, summary: Config, what: str) -> str | None:
        url, folder = self._run.url if self._is_online else None, Path(self._run.dir).parent
        try:
            self._run.finish(exit_code=int(summary["status"] not in ("finished", "pruned")))
        except TimeoutError:
            command = _sync_command([folder], "--no-skip-online")
            return f"wandb did not take all of {what} in time. To upload the rest: {command}"
        if not self._is_online:
            return f"wandb logged offline{self._why_private}. To upload {what}: {_sync_command(self._unsynced())}"
        return f"wandb has {what}: {url}" if url else None


def _sync_command(folders: Sequence[Path], *flags: str) -> str:
    return shlex.join(["wandb", "sync", *flags, *(shown_path(folder, local=True) for folder in folders)])


def _records(folder: Path) -> Iterator[Config]:
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError):  # The last line may be half written.
                yield json.loads(line)
