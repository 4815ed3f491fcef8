"""Check a layout without training: its devices, versions, interfaces and links."""

from collections.abc import Sequence

from runner.cli import experiment_parser
from runner.config.composition.compose import Composer
from runner.config.identity import key_of
from runner.config.job import Job
from runner.contracts import Config
from runner.launch.dry_run import ask_loader, dry_run
from runner.launch.local.spawner import Spawner
from runner.launch.supervisor import run_in_scratch
from runner.records.terminal.console import Console
from runner.runtime.assignment import Mode
from runner.text import table

VERSIONS = ("python", "torch", "pytorch-lightning", "cuda")


def main(arguments: Sequence[str]) -> int:
    options = experiment_parser("doctor", __doc__).parse_intermixed_args(arguments)
    composer, console = Composer(options.config_dir, options.config_name, ask_loader), Console()
    with Spawner.kept() as spawner:
        job = _job(composer, options.overrides, spawner)
        job.mode = Mode(checks_links=True)
        ended = run_in_scratch(job)
    processes, links = ended.found("process"), ended.found("link")
    faults = {(fault["source"], fault["target"]): fault["message"] for fault in ended.found("fault")}
    if processes:
        console.say(_processes(processes))
    if links:
        console.say("\n" + _links(links, faults))
    for message in faults.values():
        console.warn(f"Error: {message}")
    if ended.summary and not ended.code and not faults:
        if links:
            console.say("\nEvery value arrived as it was sent, and all processes have the same experiment and data.")
        else:
            console.say("\nOne process has no links to check. For two, set strategy=ddp trainer.devices=2.")
        for reason in ended.summary["inexact_because"]:
            console.say(f"Not exact: {reason}.")
    return ended.code or int(bool(faults))


def _job(composer: Composer, overrides: Sequence[str], spawner: Spawner) -> Job:
    """The job to check. If the user names no layout, it uses all of this host's GPUs, or two CPU processes."""

    def composed(*more: str) -> Job:
        return composer.job(composer.compose([*more, *overrides]), adaptable=True)

    job = composed()
    if job.choices["strategy"] != "single" or "strategy" in map(key_of, overrides):
        return job
    if job.placement or job.config["trainer"]["nodes"] * job.config["trainer"]["devices"] > 1:
        return composed("strategy=ddp")
    gpus = dry_run(job, spawner, Console())["hardware"]["gpus"]
    return composed("strategy=ddp", f"trainer.devices={gpus or 2}")


def _processes(found: Sequence[Config]) -> str:
    names = [name for name in VERSIONS if any(name in one["versions"] for one in found)]
    rows = [
        [
            one["member"],
            one["hardware"]["host"],
            f"{one['device']}: {one['hardware']['processor']}",
            f"{one['interface']} {one['address']}",
            *(one["versions"].get(name, "") for name in names),
        ]
        for one in sorted(found, key=lambda one: one["order"])
    ]
    return table([["Process", "Host", "Device", "Interface", *names], *rows])


def _links(found: Sequence[Config], faults: dict[tuple[str, str], str]) -> str:
    rows = [["Link", "Over", "Values", "Latency", "Bandwidth"]]
    for link in sorted(found, key=lambda link: (link["source"], link["target"])):
        source, target = link["source"], link["target"]
        values = "WRONG" if (source, target) in faults or (target, source) in faults else "correct"
        latency, bandwidth = f"{link['latency'] * 1e6:,.0f} µs", f"{link['bandwidth'] / 1e6:,.0f} MB/s"
        rows.append([f"{source} <-> {target}", link["transport"], values, latency, bandwidth])
    return table(rows)
