"""The layouts that `verify` tries. The config is not composed again for each, so no setting follows the layout."""

from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from runner.config.batching import Batching, with_defaults
from runner.config.composition.compose import Composer
from runner.config.job import Job
from runner.config.validate import validated_group
from runner.contracts import Config
from runner.runtime.assignment import Mode
from runner.text import counted

# Three replicas split the default eight slices unevenly, which two would not test.
DEFAULT_REPLICAS = 3
SYNCHRONOUS = {"mode": "sync", "aggregate": None}


@dataclass(frozen=True)
class Layout:
    label: str
    choice: str
    strategy: Config
    nodes: int = 1
    devices: int = 1

    def place(self, job: Job) -> Job:
        trainer = {**job.config["trainer"], "nodes": self.nodes, "devices": self.devices}
        config = {**job.config, "strategy": self.strategy, "trainer": trainer}
        return replace(job, config=config, choices={**job.choices, "strategy": self.choice})


def traced(composer: Composer, job: Job, steps: int) -> Job:
    """The user's job, changed to run locally under parity=exact, trace its first `steps` and store nothing."""
    config = with_defaults({**job.config, "parity": "exact", "resume": None})
    config["cluster"] = _option(composer, "cluster", "local")
    # Evaluation is not compared, and a whole split may take longer than the steps.
    config["debug"] = {**config["debug"], "eval_slices": 1, "profile": False}
    # A ModelCheckpoint with a folder of its own would replace the files of a real run.
    config["callbacks"] = {
        name: {**node, "dirpath": None} if node["_target_"].endswith(".ModelCheckpoint") else node
        for name, node in config["callbacks"].items()
    }
    return replace(job, config=config, placement=None, mode=Mode(traced_steps=steps))


def caveats(job: Job) -> list[str]:
    """A note for each of the user's settings that does not promise equal bits, saying what is verified instead."""
    notes = []
    if job.config["parity"] == "fast":
        notes.append("parity=fast makes no promise of equal bits, so this verifies it as parity=exact.")
    if job.choices["strategy"] == "parameter_server":
        notes += [
            f"strategy.{key}={job.config['strategy'][key]} makes no promise of equal bits, so this verifies it as "
            f"strategy.{key}={value or 'null'}."
            for key, value in SYNCHRONOUS.items()
            if job.config["strategy"].get(key, value) != value
        ]
    return notes


def one_device(composer: Composer) -> Layout:
    return Layout("one device", "single", _option(composer, "strategy", "single"))


def distributed(composer: Composer, job: Job) -> list[Layout]:
    """DDP, a parameter server and any strategy of the user's own."""
    batching, trainer = Batching.of(job.config), job.config["trainer"]
    wanted = batching.replicas if batching.replicas > 1 else DEFAULT_REPLICAS
    replicas = min(wanted, batching.recipe.slices)
    # The user's own nodes and devices are kept where they give that many.
    nodes, devices = (trainer["nodes"], trainer["devices"]) if replicas == batching.replicas > 1 else (replicas, 1)
    strategies = {name: _option(composer, "strategy", name) for name in ("ddp", "parameter_server")}
    if job.choices["strategy"] != "single":
        strategies[job.choices["strategy"]] = job.config["strategy"]
    strategies["parameter_server"] = {**strategies["parameter_server"], **SYNCHRONOUS}
    return [Layout(_label(name, replicas), name, strategy, nodes, devices) for name, strategy in strategies.items()]


def _label(strategy: str, replicas: int) -> str:
    if strategy == "parameter_server":
        return f"parameter server, {counted(replicas, 'worker')}"
    return f"{'DDP' if strategy == 'ddp' else strategy}, {counted(replicas, 'replica')}"


def _option(composer: Composer, group: str, name: str) -> Config:
    option: Any = composer.loader.repository.load_config(f"{group}/{name}")
    return validated_group(group, OmegaConf.to_container(option.config))
