"""Show the batch arithmetic and which replica gets which slices, without training."""

from collections.abc import Sequence

from runner.cli import experiment_parser
from runner.commands.train import prepare
from runner.config.batching import Batching
from runner.config.composition.chosen import unused_settings_error
from runner.config.composition.compose import Composer
from runner.errors import InputError
from runner.launch.dry_run import ask_loader, dry_run
from runner.launch.local.spawner import Spawner
from runner.records.terminal import report
from runner.records.terminal.console import Console
from runner.text import counted


def main(arguments: Sequence[str]) -> int:
    options = experiment_parser("plan", __doc__).parse_intermixed_args(arguments)
    composer = Composer(options.config_dir, options.config_name, ask_loader)
    _, job = prepare(composer, options.overrides)
    console = Console()
    with Spawner.kept() as spawner:
        facts = dry_run(job, spawner, console)
    if refusal := unused_settings_error(job, facts):
        raise InputError(refusal)
    job.config |= {group: facts["config"][group] for group in ("batch", "scaling")}
    batching = Batching.of(job.config)
    members = batching.strategy.members(batching.replicas)
    console.say(report.opening(job, batching, facts, counted(len(members), "process")))
    console.say()
    console.say(report.assignment(batching))
    if facts["last_batch"] != batching.recipe.size:
        console.say(f"An epoch's last batch has {counted(facts['last_batch'], 'row')}.")
    for reason in facts["inexact"]:
        console.say(f"Not exact: {reason}.")
    for text in facts["warnings"]:
        console.warn(f"Warning: {text}")
    return 0
