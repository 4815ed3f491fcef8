"""Train a few steps twice on one device, with DDP and on a parameter server, and say where they differ."""

from collections.abc import Sequence
from dataclasses import replace

from runner.cli import experiment_parser
from runner.commands.train import prepare
from runner.config.batching import Batching
from runner.config.composition.compose import Composer
from runner.config.job import Job
from runner.errors import InputError, error_for
from runner.launch.dry_run import ask_loader
from runner.launch.local.spawner import Spawner
from runner.launch.supervisor import run_in_scratch
from runner.records.run import Ended
from runner.records.terminal.console import Console
from runner.text import counted
from runner.verify import layouts
from runner.verify.layouts import Layout
from runner.verify.verdict import Verdict, judge

STEPS = 5
LABEL_WIDTH = 30


class Warnings(Console):
    """A console that shows each warning once across all runs. Errors are reported in the verdicts instead."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self._seen: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._seen and not text.startswith("Error: "):
            self._seen.add(text)
            super().warn(text)


class Interrupted(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


def main(arguments: Sequence[str]) -> int:
    parser = experiment_parser("verify", __doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help=f"how many steps to compare (default: {STEPS})")
    options = parser.parse_intermixed_args(arguments)
    if options.steps < 1:
        raise InputError(f"--steps {options.steps} leaves nothing to compare. Give 1 or more.")
    composer, console = Composer(options.config_dir, options.config_name, ask_loader), Console()
    _, job = prepare(composer, options.overrides)
    if job.config["trainer"]["max_steps"] == 0:
        raise InputError("trainer.max_steps=0 leaves nothing to compare. Set it to 1 or more, or to null.")
    for note in layouts.caveats(job):
        console.say(note)
    try:
        with Spawner.kept():
            verdicts = _verify(composer, layouts.traced(composer, job, options.steps), console)
    except Interrupted as interruption:
        return interruption.code
    faults = {label: verdict for label, verdict in verdicts.items() if verdict.code}
    for label, verdict in faults.items():
        console.say(f"\n[{label}] {verdict.explanation}")
    if not faults:
        console.say("\nAll layouts agree bit for bit: in the data, the losses, the gradients, the weights and buffers.")
    return min((verdict.code for verdict in faults.values()), default=0)


def _verify(composer: Composer, job: Job, console: Console) -> dict[str, Verdict]:
    """Each layout's verdict against one device, by its label."""
    warnings, single = Warnings(), layouts.one_device(composer)
    console.say(f"Verifying up to {counted(job.mode.traced_steps, 'step')} on local processes.")
    reference = _run(single.place(job), warnings)
    if reference.code:
        raise error_for(reference.code, reference.summary["error"])
    summary = reference.summary
    console.say(f"A batch has {counted(summary['global_batch'], 'row')} in {counted(summary['slices'], 'slice')}.")
    if summary["slices"] == 1:
        console.say("One slice occupies one replica. To verify several, set batch.slices=2 or more.")
    console.say(
        f"\n{single.label:<{LABEL_WIDTH}} trained  {summary['fingerprint']}, {counted(summary['steps'], 'step')}"
    )
    # The task, the schedule's length and the slices were decided only once the data and model were built.
    settled = {key: reference.job.config[key] for key in ("task", "scheduler", "batch")}
    job = replace(job, config={**job.config, **settled}, tasks={}, unset=[])

    def compared(layout: Layout, repeated: bool = False) -> dict[str, Verdict]:
        verdict = judge(reference, _run(layout.place(job), warnings), repeated)
        console.say(f"{layout.label:<{LABEL_WIDTH}} {verdict.brief}")
        return {layout.label: verdict}

    verdicts = compared(replace(single, label="one device, again"), repeated=True)
    if any(verdict.code for verdict in verdicts.values()):
        console.say("The other layouts are skipped, since two runs on one device already differ.")
        return verdicts
    for layout in layouts.distributed(composer, job):
        if summary["slicing"] == "networks" and not Batching.of(layout.place(job).config).strategy.lets_slices_meet:
            console.say(f"{layout.label:<{LABEL_WIDTH}} left out, since it cannot run batch.slicing=networks")
        else:
            verdicts |= compared(layout)
    return verdicts


def _run(job: Job, warnings: Warnings) -> Ended:
    ended = run_in_scratch(job, warnings)
    if ended.summary["status"] == "interrupted":
        raise Interrupted(ended.code)
    return ended
