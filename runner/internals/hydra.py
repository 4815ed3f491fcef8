"""Hydra's and OmegaConf's private names, and its loader, made to parse each file once."""

import copy
import glob
import logging
import pickle
import re
import threading
from argparse import ArgumentParser
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any, Self

from hydra._internal import defaults_list, utils
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository, IConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.instantiate import _instantiate2
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import GroupDefault, InputDefault, ResultDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import VersionBase
from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf._utils import get_omega_conf_dumper
from omegaconf.basecontainer import BaseContainer

__all__ = ["Callbacks", "Hydra", "create_config_search_path", "get_args_parser", "get_omega_conf_dumper"]

DISPLACEABLE = ("model", "data", "optimizer", "scheduler")
PATHS = "paths/default"
GLOBAL_HEADER = re.compile(r"^(---)? *# *@package +_global_[ \t]*$", re.MULTILINE)

_parsed: dict[tuple[str, ...], bytes] = {}
"""The built-in files by their place and text, so that a program's later runs need not parse them again."""


def get_args_parser() -> ArgumentParser:
    """Hydra makes one flag's help only when it is shown, and Python 3.14's argparse refuses help that is no string."""
    parsers: Any = ArgumentParser
    parsers._check_help = lambda *_: None  # It hides the check of a base class.
    try:
        return utils.get_args_parser()
    finally:
        del parsers._check_help


class Repository(ConfigRepository):
    """Reads each file once, so a sweep's last job has the settings that the files held for its first."""

    def __init__(
        self, search_path: ConfigSearchPath, check_file: Callable[[str, str], None], passed_over: Collection[Path]
    ) -> None:
        """`check_file` is given a file's name and text before Hydra parses it."""
        super().__init__(search_path)
        self._check_file, self._passed_over = check_file, passed_over
        self._read: dict[tuple[str, ...], bytes] = {}
        """The parsed files. They are pickled because Hydra modifies what it loads, and unpickling is a cheap copy."""
        self.more_groups: dict[str, list[str]] = {}
        """By built-in file: groups that join its defaults list after the first entry, with nothing chosen."""

    def __deepcopy__(self, _: object) -> Self:
        # Hydra copies us for each composition, only so that it may replace `sources`. A deep copy would take in the
        # whole ConfigStore.
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.scheme() not in ("file", "pkg"):
            return super().load_config(config_path)
        key = (source.provider, source.full_path(), config_path)
        if key not in self._read:
            folder = Path(source.path) if source.scheme() == "file" else resources.files(source.path)
            file = folder / source._normalize_file_name(config_path)
            try:
                text = file.read_text(encoding="utf-8-sig")
            except UnicodeDecodeError as error:
                raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
            if not (is_built_in := source.provider in ("hydra", "main")):
                self._check_file(str(file), text)
            known, version = _parsed if is_built_in else {}, (*key, text)
            if version not in known:
                known[version] = pickle.dumps(_with_late_header(super().load_config(config_path), text))
            self._read[key] = known[version]
        result: ConfigResult = pickle.loads(self._read[key])
        if source.provider == "main" and result.defaults_list:
            groups = self.more_groups.get(source._normalize_file_name(config_path), ())
            result.defaults_list[1:1] = [GroupDefault(group=group, value=None) for group in groups]
        return result

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        if not self._passed_over or object_type != ObjectType.CONFIG:
            return super()._find_object_source(config_path, object_type)
        file = ConfigSource._normalize_file_name(config_path)
        usable = (source for source in self.sources if Path(source.path, file) not in self._passed_over)
        return next((source for source in usable if source.is_config(config_path)), None)

    def _create_defaults_list(self, config_path: str, defaults: ListConfig) -> list[InputDefault]:
        entries: Any = OmegaConf.to_container(defaults)
        for entry in entries:
            for group in entry if isinstance(entry, dict) else ():
                # YAML reads a bare off as false.
                if entry[group] is False and str(group).endswith("sharding"):
                    entry[group] = "off"
                    defaults = ListConfig(entries)
        return super()._create_defaults_list(config_path, defaults)


def _with_late_header(result: ConfigResult | None, text: str) -> ConfigResult | None:
    """Honour `# @package _global_` after a comment, a --- or a byte order mark, where Hydra misses it."""
    if result and not result.header["package"] and "_target_" not in result.config and GLOBAL_HEADER.search(text):
        result.header["package"] = "_global_"
    return result


class Loader(ConfigLoaderImpl):
    def __init__(
        self, search_path: ConfigSearchPath, check_file: Callable[[str, str], None], passed_over: Collection[Path] = ()
    ) -> None:
        super().__init__(search_path)
        self.repository: Repository = Repository(search_path, check_file, passed_over)
        self.latest = DictConfig({})
        """The config last merged from files. It outlives a failed override, and tells which keys are valid."""
        self.latest_choices: dict[str, str] = {}
        self._latest_defaults: list[ResultDefault] = []
        self._typed: dict[str, str] = {}
        """The overrides being composed. Their keys keep any + or ~."""

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: IConfigRepository) -> DictConfig:
        merge = super()._compose_config_from_defaults_list
        self.latest = merge(defaults, repo)
        if self._lacks_paths(defaults, repo):
            defaults = [ResultDefault(config_path=PATHS, package="paths"), *defaults]
            self.latest = merge(defaults, repo)
        if displaced := [default for default in defaults if self._is_displaced(default, repo)]:
            rate = OmegaConf.select(self.latest, "optimizer.lr")
            kept = [default for default in defaults if default not in displaced]
            self.latest = merge(kept, repo)
            for default in displaced:
                self._make_room(str(default.package), rate)
        paths = (str(default.config_path).rpartition("/") for default in defaults)
        self.latest_choices = {group: name for group, _, name in paths if group}
        self._latest_defaults = defaults
        return self.latest

    def latest_user_files(self) -> Iterator[tuple[str, str, ConfigResult]]:
        """Those that went into `latest`, each with its config path and the package in which it landed."""
        for default in self._latest_defaults:
            source = self.repository._find_object_source(str(default.config_path), ObjectType.CONFIG)
            if source and source.provider == "user" and (file := self.repository.load_config(str(default.config_path))):
                yield str(default.config_path), default.package or "", file

    def misnamed(self, config_path: str) -> Path | None:
        """A user's file that would be this config if it ended in .yaml, such as NAME.yml or NAME.yaml.txt."""
        stem = re.sub(r"\.ya?ml$", "", config_path, flags=re.IGNORECASE)
        bases = (Path(source.path, stem) for source in self.repository.sources if source.provider == "user")
        files = (file for base in bases for file in base.parent.glob(f"{glob.escape(base.name)}.[yY]*"))
        return next((file for file in files if file.suffix != ".yaml"), None)

    def _load_configuration_impl(self, config_name: str | None, overrides: list[str], *more: Any, **named: Any) -> Any:
        self._typed = {key: value for key, _, value in (override.partition("=") for override in overrides)}
        with _wrapped(defaults_list, "_create_interpolation_map", _map_if_read):
            return super()._load_configuration_impl(config_name, overrides, *more, **named)

    def _lacks_paths(self, defaults: list[ResultDefault], repo: IConfigRepository) -> bool:
        """Whether a value reads a ${paths.…} that only the primary config of the user's own program would load."""
        if not repo.config_exists(PATHS) or any(default.package == "paths" for default in defaults):
            return False
        config: Any = OmegaConf.to_container(self.latest)
        read = set(re.findall(r"\$\{paths\.(\w+)", f"{config} {self._typed}"))
        added = {key.lstrip("+").removeprefix("paths.") for key in self._typed if re.match(r"\++paths\.", key)}
        given = config["paths"] if isinstance(config.get("paths"), dict) else ()
        return bool(read - added - set(given))

    def _is_displaced(self, default: ResultDefault, repo: IConfigRepository) -> bool:
        """Whether an override such as model._target_=my.Net replaces this built-in choice and its settings."""
        group = default.package
        if group not in DISPLACEABLE or not str(default.config_path).startswith(f"{group}/"):
            return False
        option = repo.load_config(str(default.config_path))
        own = OmegaConf.select(option.config, "_target_") if option and option.provider == "main" else None
        key = f"{group}._target_"
        chosen = self._typed.get(key) or self._typed.get(f"++{key}") or OmegaConf.select(self.latest, key)
        return own is not None and own != chosen

    def _make_room(self, group: str, rate: Any) -> None:
        """Add the overridden keys to a group whose built-in choice was replaced, so that the overrides apply."""
        typed = {key.removeprefix(f"{group}."): None for key in self._typed if key.startswith(f"{group}.")}
        keys = {key: None for key in typed if "." not in key} | ({"lr": rate} if group == "optimizer" else {})
        self.latest[group] = OmegaConf.merge(keys, self.latest.get(group) or {})

    def forget(self) -> None:
        self.latest = DictConfig({})


def _map_if_read(original: Callable[..., Any], overrides: Any, defaults: list[InputDefault], self_added: bool) -> Any:
    """Skip Hydra's slow copy of the known choices for each file, unless a ${…} in the file's defaults may read it."""
    return original(overrides, defaults, self_added) if any("${" in str(vars(one)) for one in defaults) else None


@contextmanager
def watched_interpolations(watch: Callable[[str, Any], None]) -> Iterator[None]:
    """Each time that a value is resolved, `watch` is given its text and its result, and may raise."""

    def resolve(original: Callable[..., Any], owner: Container, parse_tree: Any, node: Any, **more: Any) -> Any:
        result = original(owner, parse_tree, node, **more)
        watch(str(node._value()), result)
        return result

    with _wrapped(Container, "resolve_parse_tree", resolve):
        yield


@contextmanager
def resolvers_replaced() -> Iterator[None]:
    """For the block, registering a resolver under a name that is taken is no error."""

    def register(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
        original(*arguments, **{**named, "replace": True})

    with _wrapped(OmegaConf, "register_new_resolver", register):
        yield


@contextmanager
def mappings_passed_as(kind: Callable[[dict[Any, Any]], Any]) -> Iterator[None]:
    """For the block, `instantiate` gives each target, nested ones too, a `kind` in place of each plain dict."""

    def converted(value: Any) -> Any:
        if type(value) is dict:
            return kind({name: converted(item) for name, item in value.items()})
        return [converted(item) for item in value] if type(value) is list else value

    def call(original: Callable[..., Any], target: Any, partial: bool, args: Any, named: Any, key: str) -> Any:
        return original(target, partial, args, {name: converted(value) for name, value in named.items()}, key)

    with _wrapped(_instantiate2, "_call_target", call):
        yield


@contextmanager
def _wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For the block, this thread's calls of a function go to `wrapper`, with that function as the first argument."""
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*arguments: Any, **named: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *arguments, **named)
        return original(*arguments, **named)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def own_hydra() -> Iterator[None]:
    """Set the caller's Hydra aside for the block."""
    instances, logger = Singleton._instances, logging.getLogger("hydra.utils")
    theirs = {kind: instances.pop(kind, None) for kind in (GlobalHydra, HydraConfig, JobRuntime, VersionBase)}
    resolvers, disabled = dict(BaseContainer._resolvers), logger.disabled
    try:
        yield
    finally:
        for kind, instance in theirs.items():
            instances.pop(kind, None)
            if instance is not None:
                instances[kind] = instance
        BaseContainer._resolvers.update(resolvers)
        logger.disabled = disabled


def returned_value(returned: Any) -> Any:
    """The value of a JobReturn, whose public property raises for a failed job. Anything else is returned as it is."""
    return getattr(returned, "_return_value", returned)
