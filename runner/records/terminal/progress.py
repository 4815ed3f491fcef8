"""The messages and the progress bar that are shown during a run."""

from pathlib import Path

from runner.config.batching import Batching
from runner.config.job import Job
from runner.contracts import Config
from runner.records.folder import LOGS, step_checkpoints
from runner.records.terminal import report
from runner.records.terminal.console import Console
from runner.text import counted, number, shown_path

MAX_REPLICAS_SHOWN = 8
MAX_PROMPT_SHOWN = 80


class Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._said: set[str] = set()
        self._last_validation = ""

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._console.warn(f"Warning: {text}")

    def not_exact(self, reason: str) -> None:
        self.say_once(f"Not exact: {reason}.")

    def graphs(self, streams: int, reason: str | None) -> None:
        if streams:
            self.say_once(f"The slices are replayed from CUDA graphs, {streams} at a time.")
        else:
            self.say_once(f"The slices run eagerly, without CUDA graphs, because {reason}.")

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._console.say(text)

    def opening(self, job: Job, batching: Batching, facts: Config) -> None:
        self._console.say(report.opening(job, batching, facts, _placement(job, batching)))
        if job.earlier is not None:
            self._console.say(f"Resuming from step {facts['first_step']:,}.")
        if not (job.placement or job.sweep) and (hint := report.idle_hardware(job, batching, facts["hardware"])):
            self._console.say(hint)
        idle = batching.replicas - batching.recipe.slices
        if idle > 0 and batching.strategy.shares_batches and not job.scratch:
            remedy = (
                "\nBatchNorm needs 32 rows in each slice. To use all replicas, raise batch.size or set "
                "trainer.sync_batchnorm=true."
            )
            self.warn_once(
                f"The experiment has {counted(batching.recipe.slices, 'slice')}, so {idle} of the replicas will idle."
                + (remedy if facts.get("slices_follow_batch_norm") else "")
            )
        if job.earlier and (text := _schedule_end_warning(job, batching, facts)):
            self.warn_once(text)
        for text in facts["warnings"]:
            self.warn_once(text)

    def step(self, record: Config, summary: Config) -> None:
        """Update the progress bar. `record` has the form of a line of metrics.jsonl."""
        if (monitor := summary["monitor"]["name"]) in record:
            self._last_validation = f"  {monitor} {number(record[monitor])}"
        detail = f"loss {record['train/loss']:.4f}" if record.get("train/loss") is not None else ""
        losses = [value for key, value in record.items() if key.startswith("replica/") and key.endswith("/loss")]
        if 1 < len(losses) <= MAX_REPLICAS_SHOWN:
            detail += f" (replicas {' '.join(f'{loss:.3f}' for loss in losses)})"
        detail += self._last_validation
        self._console.progress("Training", record["step"], summary["total_steps"], "step", detail)

    def samples(self, step: int, samples: list[Config]) -> None:
        """Show generated text with `repr`, so that none of its line breaks or control sequences reach the terminal."""
        lines = [f"Samples at step {step:,}:"]
        for sample in samples:
            prompt = sample["prompt"][-MAX_PROMPT_SHOWN:]
            lines.append(f"  {'…' if prompt != sample['prompt'] else ''}{prompt!r} → {sample['generated']!r}")
        self._console.say("\n".join(lines))

    def closing(self, summary: Config, folder: Path) -> None:
        status = summary["status"]
        if status == "finished":
            self._console.say(report.closing(summary, folder))
            return
        if status == "pruned":
            return self._console.say(f"Paused at step {summary['steps']:,}.{self._last_validation}")
        self._console.warn(f"The run is marked {status}. Its logs are in {shown_path(folder / LOGS)}.")
        self.how_to_resume(summary, folder)

    def how_to_resume(self, summary: Config, folder: Path) -> None:
        if summary["status"] == "interrupted" or step_checkpoints(folder):
            self._console.warn(f"Resume it with: {report.resume_command(folder)}")


def _schedule_end_warning(job: Job, batching: Batching, facts: Config) -> str | None:
    """Warn that an extended run keeps its old schedule, since a new one would have changed the completed steps."""
    node, total = job.config["scheduler"], facts["total_steps"]
    is_longer = total > (job.earlier or {}).get("total_steps", total)
    if not (is_longer and node.get("floor") and total > node.get("total_steps", total)):
        return None
    return (
        f"The run now has {total:,} steps, and its schedule still ends at scheduler.total_steps={node['total_steps']}: "
        f"after that the learning rate stays at its floor, {node['floor'] * batching.recipe.lr:g}.\n"
        f"For a new schedule, start a new experiment from the run's weights with init_from={shown_path(job.folder)}, "
        f"or train again from the start with scheduler.total_steps={total}."
    )


def _placement(job: Job, batching: Batching) -> str:
    if job.placement:
        return f"{counted(len(job.placement.tasks), 'task')} of {job.placement.name}"
    processes = len(batching.strategy.members(batching.replicas))
    return "1 local process" if processes == 1 else f"{processes} local processes (no cluster)"
