"""A run as its supervisor records it: each event is passed to the folder, the console and the logger."""

import math
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from runner.comm import Message
from runner.config.batching import Batching
from runner.config.composition.chosen import unused_settings_error
from runner.config.horizon import lengthening_error
from runner.config.identity import experiment_hash, fixed_settings
from runner.config.job import Job
from runner.contracts import Config
from runner.errors import RunError, unwritable
from runner.migrations.runs import has_corrected_test_split, resume_virtual_ranks
from runner.records.checks.facts import differences_in_arithmetic
from runner.records.checks.provenance import foreign_checkpoint, missing_checkpoints
from runner.records.checks.sources import Sources
from runner.records.code import Code
from runner.records.folder import SUMMARY
from runner.records.run_files import RunFiles
from runner.records.samples import Images, add_samples, forget_samples_after
from runner.records.summary import changed_inputs, first_summary, recorded_facts, replicas_at_end
from runner.records.terminal.console import Console
from runner.records.terminal.progress import Progress
from runner.records.tracker import Tracker, run_info
from runner.text import counted, shown_path

# A disk with less free space counts as full. A failed save deletes its partial file, which frees a little.
FULL_BYTES = 2**20


@dataclass
class Ended:
    """The outcome of a job."""

    job: Job
    code: int
    """The exit status."""
    summary: Config = field(default_factory=dict)
    """Empty in a task that records nothing."""
    findings: list[Message] = field(default_factory=list)
    """What the processes reported for doctor or verify."""

    def found(self, topic: str) -> list[Message]:
        return [finding for finding in self.findings if finding["topic"] == topic]


class Run:
    """Records one run from the messages of its processes. Holds the run folder's lock from construction until `end`."""

    def __init__(self, job: Job, batching: Batching, console: Console) -> None:
        self.job, self.batching, self.console = job, batching, console
        self.summary = first_summary(job, batching)
        self.started = False
        self._replicas = replicas_at_end(job.earlier or self.summary)
        """The number of replicas that trained most recently."""
        cluster_job = self.summary["cluster_job"]
        is_same_job = cluster_job is not None and cluster_job == (job.earlier or {}).get("cluster_job")
        self.has_been_resized = is_same_job and (self._replicas != batching.replicas or "membership" in self.summary)
        """Whether the cluster has ever restarted this job at another size, as torchrun does."""
        self._recorded = False
        """Whether this start has been written to the folder.

        On a resume, that waits until the checkpoint is restored.
        """
        self._encoding: Config | None = None
        self._last_samples: tuple[float, list[Config]] = math.inf, []
        """The latest samples with their step. It starts at infinity, since samples.jsonl may hold any step."""
        self._progress = Progress(console)
        self._tracker = Tracker(job.config["logger"], self._warn_of_logger)
        self._held_back: list[str] = []
        self._code = None if job.scratch else Code(job.working_folder, self.note)
        self._findings: list[Message] = []
        self._began, self._earlier_seconds = time.monotonic(), self.summary["seconds"]
        self._files = RunFiles(job, self.summary, console.warn)
        self.folder, self.log, self.list_processes = self._files.folder, self._files.log, self._files.list_processes
        self.sources = Sources(job, self.summary, self.folder.path, self.note, self.mark_inexact)
        self._images = Images(self.folder.path)
        self.logger_client = self._tracker.client(run_info(job, self.summary, self.folder.path))

    def objection(self, facts: Config) -> str | None:
        """Why the loaded experiment is not the one that this folder holds."""
        return (
            unused_settings_error(self.job, facts)
            or lengthening_error(self.job, facts)
            or changed_inputs(self.summary, facts, self.job.config)
            or self.sources.objection(facts["sources"], self.started)
            or missing_checkpoints(self.summary, self.folder.path)
            or foreign_checkpoint(self.summary, facts)
        )

    def start(self, facts: Config) -> None:
        """Every process has loaded the experiment, for the first time or after a restart. `facts` are the leader's."""
        self.console.end_progress()
        if self.started:
            self.console.say(f"Going on from step {facts['first_step']:,}.")
            self.sources.adopt(facts["sources"], restarted=True)
            return self._update()  # A restart may have changed a setting.
        self.started, self._began = True, time.monotonic()
        if self.summary.get("hardware") and facts["first_step"]:
            for what, now, before in differences_in_arithmetic(self.summary, facts):
                self.mark_inexact(f"the run was resumed with {what} {now}, and began with {before}")
        if has_corrected_test_split(self.summary, facts):
            self.note("The run's earlier test rows overlapped its training rows. It is now tested on the others.")
        if reason := resume_virtual_ranks(self.summary, facts):
            self.mark_inexact(reason)
        self._keep_restored_lr(facts)
        self._adopt(facts)
        self._progress.opening(self.job, self.batching, facts)
        self.sources.adopt(facts["sources"], restarted=False)
        for reason in facts["inexact"]:
            self.mark_inexact(reason)
        if self.job.earlier is None:
            self.record_start()

    def train_on(self, replicas: int, step: int) -> None:
        """Note that this many replicas start together at this step."""
        if replicas != self._replicas:
            self.console.say(f"The run now has {counted(replicas, 'replica')}, instead of {self._replicas}.")
            self.record_membership(step, replicas, "started")

    def record_membership(self, step: int, replicas: int, change: str) -> None:
        self._replicas = replicas
        entry = {"step": step, "replicas": replicas, "change": change}
        self.summary["membership"] = [*self.summary.get("membership", ()), entry]
        self._update()

    def record_start(self) -> Config:
        """Write this start to the folder, on the first call only. Returns the run's identity, for its checkpoints."""
        if not self._recorded:
            self._record_code(wait=False)
            self._files.start(self._encoding)
            self._recorded = True
            self._open_tracker()
        return {key: self.summary[key] for key in ("id", "settings")}

    def add_sources(self, process: str, sources: Config) -> str | None:
        """Record the files that a process has imported. Returns why the run cannot continue, if it cannot."""
        before = self.sources.files
        fault = self.sources.add(process, sources)
        if fault or self.sources.files != before:
            self._update()
        return fault

    def take(self, message: Message) -> None:
        """Handle a message from one of the run's processes."""
        self.folder.check()
        match message["kind"]:
            case "note":
                self.note(message["text"])
            case "inexact":
                self.mark_inexact(message["reason"])
            case "progress" if not self.started:
                self.console.progress(message["label"], message["done"], message["total"], message["unit"])
            case "step":  # A step that is not logged, and only moves the progress bar.
                self._reach(message["record"])
            case "record":
                self._take_logged(message["record"])
            case "samples" if not self.job.scratch:
                self._take_samples(message["step"], message["samples"])
            case "logger_call" if self.logger_client is None:
                self._images.add(message["text"], message["step"])
            case "logger_call":
                self._tracker.receive(message["text"], message["step"])
            case "say":
                self._progress.say_once(message["text"])
            case "graphs":
                self.summary["graphs"] = {key: message.get(key) for key in ("streams", "reason")}
                self._progress.graphs(**self.summary["graphs"])
            case "summary":
                self.summary |= message["values"]
            case "finding":
                self._findings.append(message)
            case "result":
                self.summary |= message["summary"]
            case "tested":
                self.summary["metrics"] |= message["metrics"]

    def note(self, text: str) -> None:
        self._progress.warn_once(text)

    def mark_inexact(self, reason: str) -> None:
        if reason not in (reasons := self.summary["inexact_because"]):
            self.summary |= {"exact": False, "inexact_because": [*reasons, reason]}
        self._progress.not_exact(reason)

    def end(
        self, status: str, code: int, message: str, hurried: Callable[[], bool], saved: Callable[[int], None]
    ) -> Ended:
        """Record the run's end and release its folder. Once `hurried` returns true, git and the logger are not awaited.

        `saved` is called with the exit status as soon as the run could be resumed, since a logger may take minutes
        more.
        """
        self.console.end_progress()
        self.summary |= {"status": status, "seconds": self._seconds()}
        if message:
            self.summary["error"] = message
            self.console.warn(f"Error: {message}")
        # A script may only evaluate, which makes no run.
        refused, resumed = code in (0, 2) and not self._recorded, self.job.earlier is not None
        try:
            if refused and (resumed or not self.job.sweep):
                self.folder.undo()  # Nothing ran, and the corrected command should find the folder as it was.
            # A resume that failed before its start keeps the stored summary, and the new lines of its logs.
            elif not self.job.scratch and (self._recorded or not resumed):
                saved(code := self._record_end(code, hurried))
                self._close_tracker(code, hurried)
            else:
                saved(code)
        finally:
            try:
                self.folder.unlock()
            except RunError as error:
                code = self._not_stored(error, code)
        return Ended(self.job, code, self.summary, self._findings)

    def _warn_of_logger(self, text: str) -> None:
        """Hold back a logger's warning on a full disk. The run is about to fail too, and its error explains both."""
        with suppress(OSError):
            if shutil.disk_usage(self.folder.path).free < FULL_BYTES:
                return self._held_back.append(text)
        self.console.warn(text)

    def _adopt(self, facts: Config) -> None:
        """Record what only the loaded data could decide, such as the task, the batch and the number of steps."""
        self.job.config, self.job.tasks, self.job.unset = facts["config"], {}, []
        self.batching = Batching.of(self.job.config)
        recipe = self.batching.recipe
        self.summary |= {"global_batch": recipe.size, "slices": recipe.slices, "lr": recipe.lr}
        self.summary["slicing"] = self.job.config["batch"]["slicing"]
        self.job.choices.update(facts["choices"])
        del self.summary["task_candidates"]
        self.summary |= {"choices": self.job.choices, **recorded_facts(facts)}
        self.summary["experiment_hash"] = experiment_hash(self.job.config, self.summary)
        self.summary["settings"] = fixed_settings(self.job.config)
        self._encoding = facts["encoding"]
        # The script has started its own W&B run.
        if facts.get("has_wandb_run") and self.job.choices.get("logger") == "wandb":
            self._tracker = Tracker({}, self._warn_of_logger)

    def _keep_restored_lr(self, facts: Config) -> None:
        """The checkpoint restores the optimizer's learning rate, whatever a LightningModule asks for now."""
        if (
            self.job.earlier
            and facts["first_step"]
            and "lr" in facts
            and facts["lr"] != (kept := self.job.earlier["lr"])
        ):
            self.note(
                f"The model now asks for the learning rate {facts['lr']:g}, and the run keeps its checkpoint's "
                f"{kept:g}. To change it, start a new experiment with init_from={shown_path(self.folder.path)}."
            )
            facts["lr"] = kept

    def _update(self) -> None:
        if self._recorded:
            self._files.update()

    def _reach(self, record: Config) -> None:
        self.summary |= {"steps": record["step"], "samples": record["samples"]}
        self._progress.step(record, self.summary)

    def _take_logged(self, record: Config) -> None:
        self._reach(record)
        self._tracker.log(record)
        # A run that was killed outright stored no time in its summary, but metrics.jsonl has kept count.
        self._earlier_seconds += max(0, record["seconds"] - self._seconds())
        if self._record_code(wait=False):
            self._files.update()

    def _take_samples(self, step: int, samples: list[Config]) -> None:
        if (step, samples) == self._last_samples:  # A run with hooks validates its final weights again.
            return
        if step <= self._last_samples[0]:  # After a resume or a restart, no step may appear twice.
            forget_samples_after(self.folder.path, step - 1)
        self._last_samples = step, samples
        add_samples(self.folder.path, step, samples)
        self._progress.samples(step, samples)
        self._tracker.log_samples(step, samples)

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _record_end(self, code: int, hurried: Callable[[], bool]) -> int:
        """Write the final summary. Returns the exit status, which is no longer 0 if that fails."""
        self._record_code(wait=not hurried())
        try:
            self.folder.write_summary(self.summary)
            self.folder.flush(hurried)
        except RunError as error:
            code = self._not_stored(error, code)
        except OSError as error:
            code = code or 1
            if str(error.strerror) not in self.summary.get("error", ""):
                self.console.warn(f"Error: {unwritable(self.folder.path / SUMMARY, error)}")
            self._progress.how_to_resume(self.summary, self.folder.path)
        else:
            self._progress.closing(self.summary, self.folder.path)
        return code

    def _close_tracker(self, code: int, hurried: Callable[[], bool]) -> None:
        self._open_tracker()  # A run that failed before its start is logged too.
        if final_message := self._tracker.close(self.summary, hurried):
            self.console.say(final_message)
        for text in () if code == 1 else self._held_back:
            self.console.warn(text)

    def _not_stored(self, error: RunError, code: int) -> int:
        """Report a failed upload. The working copy keeps its summary, for the next command to upload."""
        self.console.warn(f"Error: {error}")
        self.summary |= {"status": "failed", "error": str(error)}
        return code or 1

    def _record_code(self, wait: bool) -> bool:
        return self._code is not None and self._code.record(self.summary, self.folder.path, wait)

    def _open_tracker(self) -> None:
        self._tracker.open(run_info(self.job, self.summary, self.folder.path))
