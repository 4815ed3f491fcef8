"""Taking the node and device counts from a cluster, unless the user has set them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from omegaconf import DictConfig, OmegaConf

from runner.config.build import build
from runner.config.identity import key_of
from runner.config.validate import validated_group
from runner.contracts import Cluster, Placement
from runner.errors import InputError
from runner.runtime import gpus

COUNTS = ("trainer.nodes", "trainer.devices", "strategy.servers")


def place(composed: DictConfig, overrides: Sequence[str], adaptable: bool) -> Placement | None:
    """Ask the cluster plugin for this process's placement, and write its counts into `composed`.

    In an `adaptable` config, the cluster's count replaces one that was not typed, instead of conflicting with it.
    """
    typed = set(map(key_of, overrides))
    if takes_all := OmegaConf.select(composed, "trainer.devices") == "auto":
        on_cpus = OmegaConf.select(composed, "trainer.accelerator") == "cpu"
        OmegaConf.update(composed, "trainer.devices", 1 if on_cpus else max(1, len(gpus.listed())))
    values = {key: OmegaConf.select(composed, key) for key in COUNTS}
    chosen = {key: value for key, value in values.items() if type(value) is int and (key in typed or value != 1)}
    wanted = {key: value for key, value in chosen.items() if key in typed or not adaptable}
    if takes_all:  # A cluster that starts one task for each GPU decides the count itself.
        wanted.pop("trainer.devices", None)
    cluster = _cluster(composed)
    placement = cluster.join(wanted)
    if placement and takes_all:
        if placement.commands:
            raise InputError(
                f"trainer.devices=auto counts this host's GPUs, and {placement.name} runs on others. Give their number."
            )
        placement = cluster.join(wanted | {"trainer.devices": values["trainer.devices"]})
    if placement and (kept := chosen.keys() - wanted.keys() - placement.counts.keys()):
        # The cluster leaves these counts to the config, so it must make room for their replicas.
        placement = cluster.join(wanted | {key: chosen[key] for key in kept})
    if placement is None:
        return None
    for key, count in placement.counts.items():
        if wanted.get(key, count) != count:
            raise InputError(
                f"{key}={wanted[key]} is set, and {placement.name} gives {count}.\n"
                f"Leave {key} unset, set it to {count}, or change what you ask of the cluster."
            )
        if values[key] is None and key.startswith("strategy."):
            raise InputError(
                f"{placement.name} lists parameter servers, and the strategy has none.\n"
                "Set strategy=parameter_server, or list only workers."
            )
        if type(values[key]) is int:
            OmegaConf.update(composed, key, count)
    # A task that moves on to a sweep's next job may find the last job still listening.
    number = OmegaConf.select(composed, "hydra.job.num")
    return replace(placement, token=f"{placement.token}/{number}") if number else placement


def is_first_task(composed: DictConfig) -> bool:
    """Whether this is the task that writes run folders. A sweep's base config may lack settings that its jobs have."""
    with suppress(InputError):
        placement = _cluster(composed).join({})
        return placement is None or placement.index == 0
    return True


def _cluster(composed: DictConfig) -> Cluster:
    node = composed.get("cluster")
    node = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    return build("cluster", validated_group("cluster", node))
