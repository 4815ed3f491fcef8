"""Show the batch arithmetic and which replica gets which slices, without training."""

from collections.abc import Sequence

from runner.cli import experiment_parser
from runner.commands.train import prepare
from runner.config.arithmetic import Arithmetic
from runner.config.compose import Composer
from runner.launch.errand import errand
from runner.launch.spawner import Spawner
from runner.records import report
from runner.records.console import Console


def main(arguments: Sequence[str]) -> int:
    options = experiment_parser("plan", __doc__).parse_intermixed_args(arguments)
    composer = Composer(options.config_dir, options.config_name)
    _, job = prepare(composer, options.overrides)
    arithmetic = Arithmetic.of(job.config)
    console = Console()
    with Spawner.kept() as spawner:
        facts = errand(job, spawner, console)
    members = arithmetic.strategy.members(arithmetic.replicas)
    console.say(report.opening(job, arithmetic, facts, report.counted(len(members), "process")))
    console.say()
    console.say(report.assignment(arithmetic))
    if facts["last_batch"] != arithmetic.recipe.size:
        console.say(f"An epoch's last batch has {report.counted(facts['last_batch'], 'row')}.")
    for reason in facts["inexact"]:
        console.say(f"Not exact: {reason}.")
    for text in facts["warnings"]:
        console.warn(f"Warning: {text}")
    return 0
