"""From a command line to checked jobs, through Hydra.

`@hydra.main` is not used: it writes into the run folder before we can look at it, and exits with 1 on a wrong config.
"""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import get_valid_filename
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from runner.config import discovery, limits
from runner.config.batching import check, with_defaults
from runner.config.build import build
from runner.config.composition import loader_batch, resolvers, template, user_files
from runner.config.composition.choices import choices_of
from runner.config.composition.explain import explained
from runner.config.composition.loader_batch import AskLoader, LoaderBatches
from runner.config.composition.placement import place
from runner.config.identity import as_released, key_of
from runner.config.job import Job
from runner.config.places import local_path
from runner.config.schema import Root
from runner.config.trainer_keys import equivalent
from runner.config.validate import schema_of, validated
from runner.contracts import Config
from runner.errors import InputError
from runner.internals.hydra import Hydra, Loader, create_config_search_path, get_omega_conf_dumper

PRIMARY = "lockstep"
TASKS = ("classification", "regression")
# Their keys are the user's to name, so adding one needs no +.
OPEN_MAPPINGS = ("callbacks.", "callbacks={", "task.metrics.", "task.metrics={", "task.loss.", "task.loss={")
# The default data cannot list the keys of folds, since a user's own data._target_ would inherit them.
OPEN = (*OPEN_MAPPINGS, "data.folds=", "data.fold=")
LISTED = "++callbacks={_listed_:"


class Composer:
    """Hydra, set up with the user's conf/ folder first, then those of the installed plugins, then the built-in one."""

    def __init__(
        self, config_dirs: Sequence[str] = (), config_name: str | None = None, ask_loader: AskLoader | None = None
    ) -> None:
        if config_name and os.path.dirname(config_name) and os.path.isfile(config_name):  # Such as a run's config.yaml.
            config_dirs, config_name = [os.path.dirname(config_name), *config_dirs], os.path.basename(config_name)
        self._loader_batches = LoaderBatches(ask_loader)
        self.config_dirs, self.config_name = config_dirs, config_name or PRIMARY
        built_in = _built_in()
        # Hydra loads launchers from the hydra_plugins namespace alone. Joining it here, rather than at install time,
        # keeps ours out of the user's other Hydra programs.
        for entry in (str(Path(__file__).parents[2] / "hydra_path"), os.getcwd()):
            if entry not in sys.path:
                sys.path.append(entry)
        search_path = create_config_search_path(f"file://{built_in}")
        for folder in config_dirs:
            if not os.path.isdir(folder):
                raise InputError(f"The config folder {folder} does not exist. Give a folder of config groups.")
        folders = (*map(Path, config_dirs), Path("conf"))
        self._user = [path.absolute() for path in folders if path.is_dir() and not path.samefile(built_in)]
        self._built_in, self._plugins = built_in, discovery.installed()
        self._warned: set[str] = set()
        for warning in discovery.broken(self._plugins):
            self._warn(warning)
        sources = [("user", path) for path in self._user]
        sources += [(f"plugin {plugin.distribution}", plugin.folder) for plugin in self._plugins if plugin.folder]
        for provider, path in sources:
            search_path.prepend(provider, f"file://{path}", anchor=SearchPathQuery(provider="main"))
        version.setbase("1.3")
        logging.getLogger("hydra.utils").disabled = True  # It logs the errors that it raises.
        OmegaConf.register_new_resolver("replicas", _replicas, replace=True)
        OmegaConf.register_new_resolver("oc.env", template.environment_variable, replace=True)
        for path in reversed(self._user):  # So that the first folder wins, as it does with configs.
            resolvers.register(path)
        GlobalHydra.instance().clear()
        self._passed_over = [file for path in self._user for file in template.passed_over(path, built_in)]
        self.loader = Loader(search_path, user_files.check_text, self._passed_over)
        if any(map(template.has_stock_trainer, self._user)):  # Other projects add their group with +trainer=NAME.
            self.loader.repository.more_groups = {f"{PRIMARY}.yaml": ["trainer"]}
        self.hydra = Hydra(PRIMARY, self.loader)
        GlobalHydra.instance().initialize(self.hydra)

    def compose(self, overrides: Sequence[str], config_name: str | None = None) -> DictConfig:
        with explained(self.loader):
            return self.hydra.compose_config(config_name or self.config_name, opened(overrides), RunMode.RUN)

    def job(self, composed: DictConfig, folder: str | None = None, adaptable: bool = False, files: bool = True) -> Job:
        """Resolve and check a composed config.

        An `adaptable` one, such as a stored run's, takes whatever layout a cluster gives, and lets replicas idle.
        Without `files` it lacks its `hydra_files`, which take a third of the time.
        """
        overrides = [typed(override) for override in overrides_of(composed.hydra)]
        self._check_sources(composed)
        for warning in user_files.unused_settings(composed, self.loader):
            self._warn(warning)
        for file in self._passed_over:
            if (choice := f"{file.parent.name}={file.stem}") in overrides:
                self._warn(f"{choice} is the built-in choice. {file} is for Lightning's own Trainer, and is not read.")
        with explained(self.loader):
            placement = place(composed, overrides, adaptable)
            if folder is None:  # hydra.run.dir may read ${hydra:…}.
                HydraConfig.instance().set_config(composed)
            folder_is_default = folder is None and "${now:" in _plain(composed.hydra.run)["dir"]
            folder = os.path.abspath(folder or local_path(str(composed.hydra.run.dir), "hydra.run.dir"))
            if folder_is_default and placement and placement.job_id:
                # One job may run several commands, and each of them must find its own folder again.
                command = hashlib.sha256(repr(overrides).encode()).hexdigest()[:6]
                folder = os.path.abspath(f"outputs/{get_valid_filename(placement.job_id)}-{command}")
            with read_write(composed.hydra):
                composed.hydra.runtime.output_dir = folder
            HydraConfig.instance().set_config(composed)
            environment = dict(composed.hydra.job.env_set)  # It holds those of env_copy too.
            template.refuse_secret(environment)
            follows_loader = OmegaConf.select(composed, "batch.size") == "loader"
        job = Job({}, {}, overrides, folder, folder_is_default, os.getcwd(), environment=environment)

        def trial(size: int) -> Job:
            return self._resolved_job(job, deepcopy(composed), {"size": size})

        batch = self._loader_batches.of(trial, completed({})["batch"]["size"]) if follows_loader else {}
        job = self._resolved_job(job, composed, batch)
        check(job.config, allow_idle=adaptable)
        for message in filter(None, (equivalent(key_of(item)) for item in overrides if not item.startswith("~"))):
            self._warn(message)  # Only a key that the template's trainer group has, and that is ignored, gets here.
        job.hydra_files, job.placement = hydra_files(composed) if files else {}, placement
        return job

    def _resolved_job(self, bare: Job, composed: DictConfig, batch: Config) -> Job:
        """`batch` has what stands in for batch.size=loader."""
        with explained(self.loader):
            config = with_defaults(self._validated(composed, batch))
        job = replace(bare, config=config, choices=choices_of(composed, config, self.loader), tasks={})
        if job.choices.get("task") == "auto":
            self._offer_tasks(job, batch)
        return job

    def _validated(self, composed: DictConfig, batch: Config) -> Config:
        loader_batch.write(composed, batch)
        config = template.without_stock_trainer(_resolved(composed))
        return validated(completed(config) if self._user else config)  # The primary config may be the user's.

    def _check_sources(self, composed: DictConfig) -> None:
        if self._plugins:
            choices = composed.hydra.runtime.choices.items()
            for config in (self.config_name, *(f"{group.partition('@')[0]}/{name}" for group, name in choices if name)):
                if warning := discovery.check_source(config, self._user, self._plugins, self._built_in):
                    self._warn(warning)

    def _warn(self, text: str) -> None:
        if text not in self._warned:  # A sweep checks many jobs.
            self._warned.add(text)
            print(f"Warning: {text}", file=sys.stderr)

    def _offer_tasks(self, job: Job, batch: Config) -> None:
        """For task=auto: take the data's own task, or compose each task, for a choice once the data is read."""
        own = getattr(schema_of(job.config["data"]["_target_"]), "task", None)
        others = [override for override in job.overrides if not override.startswith("task=")]
        for name in [own] if own else TASKS:
            try:
                # task=auto is composed as the first task.
                is_composed = name == TASKS[0]
                config = job.config if is_composed else self._validated(self.compose([f"task={name}", *others]), batch)
                job.tasks[name] = config["task"]
            except InputError as error:
                if own:
                    raise
                job.tasks[name] = str(error)
        if own:
            job.config["task"], job.choices["task"] = job.tasks.pop(own), own


def completed(config: Config) -> Config:
    """With each of the engine's settings that `config` lacks, being from an earlier release."""
    defaults = as_released("", yaml.safe_load((_built_in() / f"{PRIMARY}.yaml").read_bytes()))
    added = {key: value for key, value in defaults.items() if key in Root.model_fields and key not in config}
    for key in ("batch", "trainer", "debug"):
        if isinstance(config.get(key), dict):
            added[key] = defaults[key] | config[key]
    return config | added


def _built_in() -> Path:
    return Path(str(import_module("runner.conf").__file__)).parent


def overrides_of(hydra: Any) -> list[str]:
    """From a config's hydra node. Reading that list plainly would resolve each ${…} in it."""
    return _plain(hydra.overrides.task)


def opened(overrides: Sequence[str]) -> list[str]:
    """The overrides as Hydra must be given them, so that those into an open mapping may add keys."""
    return [_opened(override) for override in overrides]


def _opened(override: str) -> str:
    if re.match(r"callbacks=\[\s*\{", override):
        # Hydra reads a list after a group's name as a list of its choices, but leaves a mapping alone.
        values = [override.removeprefix("callbacks=")]
        with suppress(HydraException):  # Composing reports it.
            if (parsed := OverridesParser.create().parse_override(override)).is_sweep_override():
                values = list(parsed.sweep_string_iterator())
        return "++callbacks=" + ",".join(f"{{_listed_:{value}}}" for value in values)
    return "++" + override if override.startswith(OPEN) else override


def typed(override: str) -> str:
    """The inverse of `opened`."""
    if override.startswith(LISTED):
        return f"callbacks={override.removeprefix(LISTED)[:-1]}"
    return override[2:] if override.startswith("++") and override[2:].startswith(OPEN) else override


def _plain(node: Any, resolve: bool = False) -> Any:
    return OmegaConf.to_container(node, resolve=resolve, throw_on_missing=resolve)


def _resolved(composed: DictConfig) -> Config:
    config = {}
    for key in composed:
        if key != "hydra":
            value = composed[key]
            config[str(key)] = _plain(value, resolve=True) if OmegaConf.is_config(value) else value
            limits.check_depth(str(key), config[str(key)])
    return {key: resolvers.as_plain(key, value) for key, value in config.items()}


def _replicas(*, _root_: DictConfig) -> int:
    """The ${replicas:} resolver. Settings that are wrong count as one replica here, and are reported later."""
    nodes, devices = (getattr(_root_.get("trainer"), key, None) for key in ("nodes", "devices"))
    if type(nodes) is not int or type(devices) is not int or min(nodes, devices) < 1:
        return 1
    try:
        replicas: int = build("strategy", _plain(_root_.strategy, resolve=True)).replicas(nodes * devices)
    except (InputError, KeyError, ValueError, AttributeError):
        return 1
    return replicas if replicas <= limits.MOST_REPLICAS else 1


def hydra_files(composed: DictConfig) -> dict[str, str]:
    subfolder = composed.hydra.output_subdir
    if subfolder is None:
        return {}
    task: Any = OmegaConf.to_container(composed, enum_to_str=True)
    hydra = task.pop("hydra")
    files = {"config": task, "hydra": {"hydra": hydra}, "overrides": hydra["overrides"]["task"]}
    # What OmegaConf.to_yaml writes, without its copies of the config.
    return {
        f"{subfolder}/{name}.yaml": yaml.dump(data, Dumper=get_omega_conf_dumper(), allow_unicode=True, sort_keys=False)
        for name, data in files.items()
    }
