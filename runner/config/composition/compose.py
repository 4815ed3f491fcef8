"""Composing and validating jobs with Hydra.

`@hydra.main` is not used: it writes into the run folder before that can be checked, and exits with 1 on a wrong config.
"""

import hashlib
import json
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
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.config import discovery, limits, secrets
from runner.config.batching import check, with_defaults
from runner.config.composition import environment, template, user_files
from runner.config.composition.chosen import (
    apply_recipe,
    choices_of,
    chosen_settings,
    interpolations,
    is_read,
    keep_stored_monitor,
    references,
)
from runner.config.composition.explain import explained
from runner.config.composition.loader_batch import USUAL, AskLoader, LoaderBatches
from runner.config.composition.placement import place
from runner.config.identity import key_of
from runner.config.job import Job
from runner.config.places import working_path
from runner.config.schema import Batch
from runner.config.script import decided_settings, is_script, note_overridden
from runner.config.trainer_keys import equivalent
from runner.config.validate import schema_of, schemas, validated
from runner.contracts import Config
from runner.errors import InputError
from runner.internals.hydra import Hydra, create_config_search_path, get_omega_conf_dumper
from runner.migrations.runs import add_slicing, steps_overrule_epochs
from runner.migrations.settings import primary_defaults, with_missing_settings
from runner.text import url_of

PRIMARY = "lockstep"
DEFAULT_EPOCHS = 10
TASKS = ("classification", "regression", "language_model")
# The user names the keys of these mappings, so adding one needs no +.
OPEN_MAPPINGS = ("callbacks.", "callbacks={", "task.metrics.", "task.metrics={", "task.loss.", "task.loss={")
# The default data config cannot list the fold keys, since a user's own data._target_ would inherit them.
OPEN = (*OPEN_MAPPINGS, "data.folds=", "data.fold=", "optimizer.groups=")
LISTED = "++callbacks={_listed_:"


class Composer:
    """Builds jobs with Hydra.

    It searches the user's conf/ folder, then installed plugins, then the built-in configs.
    """

    def __init__(
        self, config_dirs: Sequence[str] = (), config_name: str | None = None, ask_loader: AskLoader | None = None
    ) -> None:
        self._summary: Config | None = None
        """The summary of the stored run whose config.yaml is the primary config, if it is one."""
        if config_name and os.path.dirname(config_name) and os.path.isfile(config_name):  # Such as a run's config.yaml.
            with suppress(OSError, ValueError):
                if Path(config_name).name == "config.yaml":
                    self._summary = json.loads(Path(config_name).with_name("summary.json").read_bytes())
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
        OmegaConf.register_new_resolver("oc.env", environment.variable, replace=True)
        secrets.begin_command()
        for path in reversed(self._user):  # So that the first folder wins, as it does with configs.
            user_files.register_resolvers(path)
        GlobalHydra.instance().clear()
        self._ignored_files = [file for path in self._user for file in template.ignored_files(path, built_in)]
        self.loader = environment.SecretsLoader(search_path, user_files.check_text, self._ignored_files)
        if any(map(template.has_stock_trainer, self._user)):  # Other projects add their group with +trainer=NAME.
            self.loader.repository.more_groups = {f"{PRIMARY}.yaml": ["trainer"]}
        self.hydra = Hydra(PRIMARY, self.loader)
        GlobalHydra.instance().initialize(self.hydra)

    def compose(self, overrides: Sequence[str], config_name: str | None = None) -> DictConfig:
        with explained(self.loader):
            return self.hydra.compose_config(config_name or self.config_name, opened(overrides), RunMode.RUN)

    def job(self, composed: DictConfig, folder: str | None = None, adaptable: bool = False, files: bool = True) -> Job:
        """Resolve and validate a composed config.

        An `adaptable` config, such as a stored run's, accepts whatever layout a cluster gives, and lets replicas idle.
        Without `files` the job has no `hydra_files`, which saves a third of the time.
        """
        overrides = [typed(override) for override in overrides_of(composed.hydra)]
        self._check_sources(composed)
        for warning in user_files.unused_settings(composed, self.loader):
            self._warn(warning)
        for file in self._ignored_files:
            if (choice := f"{file.parent.name}={file.stem}") in overrides:
                self._warn(f"{choice} is the built-in choice. {file} is for Lightning's own Trainer, and is not read.")
        with explained(self.loader):
            recipe = apply_recipe(composed, overrides, self.loader, self._built_in)
            placement = place(composed, overrides, adaptable)
            HydraConfig.instance().set_config(composed)  # hydra.run.dir may read ${hydra:…}.
            if self._summary is not None:
                with open_dict(composed):
                    add_slicing(self._summary, composed)
            batch = {name: _setting(composed, f"batch.{name}") for name in Batch.model_fields}
            unset = [
                name for name, value in batch.items() if value in (None, "auto") or (name, value) == ("size", "loader")
            ]
            length = self._length(composed, overrides) | ({"batch.slicing": "auto"} if "slicing" in unset else {})

            def filled(loaders: Config) -> Config:
                return length | {f"batch.{name}": loaders.get(name, USUAL[name]) for name in USUAL if name in unset}

            as_composed = decided_settings(composed) if is_script(composed) else {}
            _write(composed, filled({}))
            folder_is_default = folder is None and "${now:" in _plain(composed.hydra.run)["dir"]
            folder = os.path.abspath(folder or working_path(str(composed.hydra.run.dir), "hydra.run.dir"))
            if folder_is_default and placement and placement.job_id:
                folder = _cluster_job_folder(composed, folder, placement.job_id, overrides)
            with read_write(composed.hydra):
                composed.hydra.runtime.output_dir = folder
            HydraConfig.instance().set_config(composed)
            variables = dict(composed.hydra.job.env_set)  # This includes the variables of env_copy.
            template.refuse_secret(variables)
        bare = Job({}, {}, overrides, folder, folder_is_default, os.getcwd(), environment=variables, recipe=recipe)
        job = self._resolved_job(bare, composed, filled({}))
        if job.config["resume_step"] is not None and not (job.config["resume"] or adaptable):
            raise InputError(f"resume_step={job.config['resume_step']} needs resume=FOLDER, the run to go back in.")
        job.chosen = chosen_settings(job, composed, self.loader, self.config_name, self._built_in)
        is_users = job.config["data"]["_target_"] not in schemas()
        if as_composed:
            is_stored = job.config["model"]["overridden"] is not None
            usual = as_composed if is_stored else decided_settings(primary_defaults())
            note_overridden(job.config, usual, as_composed, list(map(key_of, overrides)))
        # Usually the run's own processes read the loaders' settings, which avoids building the data twice.
        elif batch["size"] == "loader" or (is_users and self._needs_loader(composed, job.config, unset)):
            loaders = self._loader_batches.of(
                lambda tried: self._resolved_job(job, deepcopy(composed), filled(tried)), batch["size"] == "loader"
            )
            job = self._resolved_job(job, composed, filled(loaders))
        job.unset = [name for name in unset if is_users or name in ("slices", "slicing")]
        is_read_by_others = "task.monitor" in references(composed, ("hydra", "task"))
        if is_read_by_others or "task.monitor" in (*job.chosen, *map(key_of, overrides)):
            job.monitor = {"name": job.config["task"].get("monitor")}
        if self._summary:
            keep_stored_monitor(job, self._summary, overrides)
        check(job.config, allow_idle=adaptable)
        for message in filter(None, (equivalent(key_of(item)) for item in overrides if not item.startswith("~"))):
            self._warn(message)  # This is reached only for an ignored key of the template's trainer group.
        if is_users:  # So that Hydra's copy of the config does not pin what a loader may yet replace.
            _write(composed, {f"batch.{name}": batch[name] for name in USUAL if name in unset})
        job.environment = secrets.variables([job.config, job.tasks]) | variables
        unresolved = {key: node for key, node in _plain(composed).items() if key != "hydra"}
        job.recorded = {"interpolations": interpolations(unresolved), "variables": environment.checksums(job.config)}
        job.hydra_files, job.placement = hydra_files(composed) if files else {}, placement
        return job

    def _length(self, composed: DictConfig, overrides: Sequence[str]) -> Config:
        trainer = {name: _setting(composed, f"trainer.{name}") for name in ("max_epochs", "max_steps")}
        if all(limit is None for limit in trainer.values()):
            return {"trainer.max_epochs": DEFAULT_EPOCHS}
        is_stored = self._summary is not None and "trainer.max_epochs" not in map(key_of, overrides)
        return {"trainer.max_epochs": None} if is_stored and steps_overrule_epochs(self._summary or {}, trainer) else {}

    def _needs_loader(self, composed: DictConfig, config: Config, unset: list[str]) -> bool:
        """Whether the training loader's settings are needed to resolve or validate the job."""
        if not (names := USUAL.keys() & unset):
            return False
        read = references(composed, ("hydra", "data"))
        lacks_rows = "size" in names and (config["batch"]["slices"] or 0) > USUAL["size"]
        return lacks_rows or any(is_read(f"batch.{name}", read) for name in names)

    def _resolved_job(self, bare: Job, composed: DictConfig, filled: Config) -> Job:
        """A copy of `bare` with the resolved config. `filled` gives the values for unset keys."""
        with explained(self.loader):
            config = with_defaults(self._validated(composed, filled))
        job = replace(bare, config=config, choices=choices_of(composed, config, self.loader), tasks={})
        if job.choices.get("task") == "auto":
            self._offer_tasks(job, filled)
        return job

    def _validated(self, composed: DictConfig, filled: Config) -> Config:
        _write(composed, filled)
        config = template.without_stock_trainer(environment.resolved(composed))
        if self._user:  # The primary config may be the user's own, written for an earlier release.
            config = with_missing_settings(config)
        config = validated(config)
        return environment.settled(config) if secrets.names_in(config) else config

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

    def _offer_tasks(self, job: Job, filled: Config) -> None:
        """For task=auto: use the data's own task, or compose every task so that one can be picked once the data is
        read.
        """
        own = getattr(schema_of(job.config["data"]["_target_"]), "task", None)
        others = [override for override in job.overrides if not override.startswith("task=")]
        for name in [own] if own else TASKS:
            try:
                # task=auto is composed as the first task.
                is_composed = name == TASKS[0]
                config = job.config if is_composed else self._validated(self.compose([f"task={name}", *others]), filled)
                job.tasks[name] = config["task"]
            except InputError as error:
                if own:
                    raise
                job.tasks[name] = str(error)
        if own:
            job.config["task"], job.choices["task"] = job.tasks.pop(own), own


def _cluster_job_folder(composed: DictConfig, dated: str, job_id: str, overrides: list[str]) -> str:
    """A default run folder that is named by the cluster job instead of the time, so that a restart finds it."""
    command = hashlib.sha256(repr(overrides).encode()).hexdigest()[:6]  # One job may run several commands.
    depth = _plain(composed.hydra.run)["dir"].partition("${now:")[2].rstrip("/").count("/")
    parent = Path(dated).parents[depth] if url_of(dated) else "outputs"
    return os.path.abspath(f"{parent}/{get_valid_filename(job_id)}-{command}")


def _setting(composed: DictConfig, key: str) -> Any:
    group, _, name = key.partition(".")
    return node[name] if isinstance(node := composed.get(group), DictConfig) and name in node.keys() else None  # noqa: SIM118


def _write(composed: DictConfig, settings: Config) -> None:
    """Set values in the composed config itself, so that ${batch.size} resolves to a number."""
    for key, value in settings.items():
        group = key.partition(".")[0]
        if group not in composed or isinstance(composed[group], DictConfig):  # Otherwise validation reports it.
            OmegaConf.update(composed, key, value, force_add=True)


def _built_in() -> Path:
    return Path(str(import_module("runner.conf").__file__)).parent


def overrides_of(hydra: Any) -> list[str]:
    """The overrides in a config's hydra node. Reading that list directly would resolve each ${…} in it."""
    return _plain(hydra.overrides.task)


def opened(overrides: Sequence[str]) -> list[str]:
    """The overrides as Hydra needs them: with ++ before those that may add a key to one of the `OPEN` mappings."""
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


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node)


def _replicas(*, _root_: DictConfig) -> int:
    """The ${replicas:} resolver: nodes × devices, whatever the strategy, so that all strategies train alike.

    Invalid settings count as one replica here, and are reported later.
    """
    nodes, devices = (getattr(_root_.get("trainer"), key, None) for key in ("nodes", "devices"))
    if type(nodes) is not int or type(devices) is not int or min(nodes, devices) < 1:
        return 1
    return nodes * devices if nodes * devices <= limits.MAX_REPLICAS else 1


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
