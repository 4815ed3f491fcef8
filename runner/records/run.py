"""A run as its supervisor records it: the summary, the logs, the console and the logger."""

import json
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from runner.config.arithmetic import Arithmetic
from runner.config.comparable import experiment_hash
from runner.config.identity import PATHS
from runner.config.job import Job
from runner.contracts import Config, Member, RunInfo
from runner.errors import InputError
from runner.launch.agreement import data_difference, differences_in_arithmetic
from runner.launch.channel import Message
from runner.launch.watchdog import Watched
from runner.records import report
from runner.records.code import DIFF, Code, describe
from runner.records.console import Console
from runner.records.files import to_json
from runner.records.folder import ENCODING, FORMAT, LOGS, PROCESSES, RunFolder, step_checkpoints
from runner.records.tracker import Tracker, sweep_group

MOST_REPLICAS_SHOWN = 8
# These would be untrue of a resumed run, which may have another layout.
OF_ONE_START = ("error", "worker_shares")


@dataclass
class Ended:
    job: Job
    code: int
    summary: Config = field(default_factory=dict)
    """Empty in a task that records nothing."""
    findings: list[Message] = field(default_factory=list)


def run_info(job: Job, summary: Config, folder: Path) -> RunInfo:
    name = job.name or " ".join(summary["overrides"]) or "default"
    sweep = sweep_group(job.sweep) if job.sweep else None
    extra = {key: summary[key] for key in ("experiment_hash",) if key in summary}
    return RunInfo(summary["id"], folder, job.config, name, job.choices["strategy"], sweep, extra)


class Run:
    def __init__(self, job: Job, arithmetic: Arithmetic, console: Console) -> None:
        self.job, self.arithmetic, self.console = job, arithmetic, console
        self.tracker = Tracker(job.config["logger"], console.warn)
        self._info: RunInfo | None = None
        self._code = None if job.scratch else Code(job.working_folder)
        self.started = False
        self.findings: list[Message] = []
        self._began = time.monotonic()
        self._notes: set[str] = set()
        self._validation = ""
        recipe = arithmetic.recipe
        self.summary: Config = {
            "format": FORMAT,
            "status": "running",
            "id": uuid.uuid4().hex[:12],
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "steps": 0,
            "samples": 0,
            "seconds": 0.0,
            "exact": True,
            "inexact_because": [],
            "overrides": job.overrides,
            "code": None,
            **{key: value for key, value in (job.earlier or {}).items() if key not in OF_ONE_START},
            "replicas": arithmetic.replicas,
            "global_batch": recipe.size,
            "slices": recipe.slices,
            "lr": recipe.lr,
            "fingerprint": None,
            "metrics": {},
            "choices": job.choices,
            "working_folder": job.working_folder,
            "cluster_job": job.placement and job.placement.job_id,
            "task_candidates": job.tasks,
        }
        self._earlier_seconds = self.summary["seconds"]
        if job.earlier is not None:
            # What is stored stays as it is until the data, too, is known to be the same.
            self.folder = RunFolder.reopen(job.folder)
            self.summary |= {"status": "running", "resumes": [*job.earlier.get("resumes", []), job.overrides]}
            return
        self.folder = RunFolder.create(job.folder, job.folder_is_default)
        try:
            self._store()
            for name, text in job.hydra_files.items():
                self.folder.write(name, text)
        except OSError as error:
            self.folder.undo()
            self.folder.unlock()
            raise InputError(
                f"{self.folder.path} cannot be written: {error.strerror}. Set hydra.run.dir to another."
            ) from error

    def _store(self) -> None:
        self.folder.write_config(self.job.config)
        self.folder.write_summary(self.summary)

    def objection(self, facts: Config) -> str | None:
        """Why the loaded experiment is not the one that this folder holds."""
        first, now = self.summary.get("init_fingerprint"), facts["init_fingerprint"]
        if first and now and first != now:
            return (
                f"The weights of init_from={self.job.config['init_from']} have changed since this run began: "
                f"their fingerprint was {first}, and is {now}.\nPut them back, or start a new run."
            )
        changed = data_difference(self.summary["data"], facts["data"]) if "data" in self.summary else None
        if changed is None:
            return None
        places = ", ".join(key for key in PATHS if key.removeprefix("data.") in self.job.config["data"]) or "data"
        return (
            f"The data has changed since this run began: {changed}.\n"
            f"Check {places}, or start a new experiment from the run's weights with init_from."
        )

    def start(self, facts: Config) -> None:
        """Every process has loaded the experiment, for the first time or after a restart."""
        self.console.end_progress()
        if self.started:
            return self.console.say(f"Going on from step {facts['first_step']:,}.")
        self.started, self._began = True, time.monotonic()
        self.job.tasks = {}
        del self.summary["task_candidates"]
        if self.summary.get("hardware") and facts["first_step"]:
            for difference in differences_in_arithmetic(self.summary, facts):
                self.mark_inexact("the run was resumed with {} {}, and began with {}".format(*difference))
        if facts["init_fingerprint"]:
            self.summary["init_fingerprint"] = facts["init_fingerprint"]
        self.job.config = facts["config"]
        self.job.choices.update(facts["choices"])
        self.summary |= {
            key: facts[key]
            for key in (
                "total_steps",
                "steps_per_epoch",
                "plan",
                "monitor",
                "parameters",
                "data",
                "data_notes",
                "versions",
                "hardware",
            )
        }
        self.summary |= {key: facts[key] for key in ("lr", "model_arguments") if key in facts}
        if facts["class_names"]:
            self.summary["class_names"] = facts["class_names"]
        if facts["encoding"] is not None:
            self.folder.write(ENCODING, json.dumps(facts["encoding"], indent=1) + "\n", sync=True)
        self.summary["experiment_hash"] = experiment_hash(self.job.config, self.summary)
        members = self.arithmetic.strategy.members(self.arithmetic.replicas)
        placement = "1 local process" if len(members) == 1 else f"{len(members)} local processes (no cluster)"
        if cluster := self.job.placement:
            placement = f"{report.counted(len(cluster.tasks), 'task')} of {cluster.name}"
        self.console.say(report.opening(self.job, self.arithmetic, facts, placement))
        if self.job.earlier is not None:
            self.console.say(f"Resuming from step {facts['first_step']:,}.")
        idle = self.arithmetic.replicas - self.arithmetic.recipe.slices
        if idle > 0 and self.arithmetic.strategy.shares_batches and not self.job.scratch:
            self.note(
                f"The experiment has {self.arithmetic.recipe.slices} slices, so {idle} of the replicas will idle."
            )
        for override in self.job.overrides:
            if override.lstrip("+").startswith(tuple(facts.get("unused_settings", ()))):
                self.note(
                    f"{override} has no effect: the LightningModule has its own. Set the model's arguments instead."
                )
        for text in facts["warnings"]:
            self.note(text)
        for reason in facts["inexact"]:
            self.mark_inexact(reason)
        self._record_code(wait=False)
        self._store()
        self._open_tracker()

    def take(self, member: Member, message: Message) -> None:
        match message["kind"]:
            case "note":
                self.note(message["text"])
            case "inexact":
                self.mark_inexact(message["reason"])
            case "progress" if not self.started:
                self.console.progress(message["label"], message["done"], message["total"], message["unit"])
            case "step":
                self._show_step(message["record"])
            case "record":
                self._show_step(message["record"])
                self.tracker.log(message["record"])
                if self._record_code(wait=False):
                    with suppress(OSError):
                        self.folder.write_summary(self.summary)
            case "finding":
                self.findings.append(message)
            case "result":
                self.summary |= message["summary"]

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self.console.warn(f"Warning: {text}")

    def log(self, member: Member, text: str) -> None:
        with suppress(OSError):  # A full disk is reported by the save that it fails.
            self.folder.append(f"{LOGS}/{member.role}-{member.rank}.log", text + "\n")

    def list_processes(self, processes: Iterable[Watched]) -> None:
        processes = list(processes)
        if any(process.pid is None for process in processes):
            return
        listed = [{**one.member._asdict(), "host": one.host, "pid": one.pid} for one in processes]
        with suppress(OSError):
            self.folder.write(PROCESSES, to_json(listed, indent=2))

    def end(self, status: str, code: int, message: str, hurried: Callable[[], bool]) -> Ended:
        self.console.end_progress()
        self.summary |= {"status": status, "seconds": self._earlier_seconds + time.monotonic() - self._began}
        if message:
            self.summary["error"] = message
            self.console.warn(f"Error: {message}")
        try:
            if self.job.scratch:
                pass
            elif not self.started and self.job.earlier is not None:
                if code == 2:  # After any other failure the new lines of the logs are worth keeping.
                    self.folder.undo()
            elif code == 2 and not self.started and not self.job.sweep:
                self.folder.undo()  # Nothing ran, and the corrected command should find its folder free.
            else:
                code = self._record_end(status, code, hurried)
        finally:
            self.folder.unlock()
        return Ended(self.job, code, self.summary, self.findings)

    def _record_end(self, status: str, code: int, hurried: Callable[[], bool]) -> int:
        self._record_code(wait=not hurried())
        try:
            self.folder.write_summary(self.summary)
        except OSError as error:
            code = code or 1
            self.console.warn(f"Error: the summary could not be saved in {self.folder.path}: {error.strerror}.")
        if status == "finished":
            self.console.say(report.closing(self.summary, self.folder.path))
        else:
            self.console.warn(
                f"The run is marked {status}. Its logs are in {report.shown_path(self.folder.path / LOGS)}."
            )
            if status == "interrupted" or step_checkpoints(self.folder.path):
                self.console.warn(f"Resume it with: {report.resume_command(self.folder.path)}")
        self._open_tracker()
        if farewell := self.tracker.close(self.summary, hurried):
            self.console.say(farewell)
        return code

    def _record_code(self, wait: bool) -> bool:
        """Take git's answer, once. Returns whether the summary has gained it."""
        if self._code is None or not self._code.is_read(wait):
            return False
        code, earlier, self._code = self._code, self.summary["code"], None
        if earlier and earlier != code.facts:
            now = describe(code.facts) if code.facts else "code that git cannot name"
            self.note(f"This run is resumed with other code: {now}. Before, it had {describe(earlier)}.")
            self.summary["earlier_code"] = [*self.summary.get("earlier_code", []), earlier]
        self.summary["code"] = code.facts
        try:
            code.store(self.folder.path, earlier)
        except OSError as error:
            self.note(f"{DIFF} could not be written: {error.strerror}.")
        return True

    def _open_tracker(self) -> None:
        if self._info is None:
            self._info = run_info(self.job, self.summary, self.folder.path)
            self.tracker.open(self._info)

    def mark_inexact(self, reason: str) -> None:
        if reason not in self._notes:
            self._notes.add(reason)
            self.summary |= {
                "exact": False,
                "inexact_because": list(dict.fromkeys([*self.summary["inexact_because"], reason])),
            }
            self.console.say(f"Not exact: {reason}.")

    def _show_step(self, record: Config) -> None:
        self.summary |= {"steps": record["step"], "samples": record["samples"]}
        monitor = self.summary["monitor"]["name"]
        if monitor in record:
            self._validation = f"  {monitor} {report.number(record[monitor])}"
        detail = f"loss {record['train/loss']:.4f}" if record.get("train/loss") is not None else ""
        losses = [value for key, value in record.items() if key.startswith("replica/") and key.endswith("/loss")]
        if 1 < len(losses) <= MOST_REPLICAS_SHOWN:
            detail += f" (replicas {' '.join(f'{loss:.3f}' for loss in losses)})"
        self.console.progress(
            "Training", record["step"], self.summary["total_steps"], "step", detail + self._validation
        )
