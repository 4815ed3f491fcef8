"""Composing and resolving a config so that it has references in place of secrets."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from functools import lru_cache, partial, reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from runner.config import limits, secrets
from runner.config.composition import template, user_files
from runner.config.composition.placement import COUNTS
from runner.config.identity import experiment_settings
from runner.contracts import Config
from runner.internals.hydra import Loader

DERIVED = "LOCKSTEP_SETTING_"
# The engine reads these settings itself, and they hold no credentials.
NEVER_SECRET = re.compile(r"(trainer|batch|debug)\..*|resume|task\.monitor|cluster\.interface|.*\._target_")
CREDENTIAL = re.compile(r"token(?!i)|secret|passw|pass\b|pwd|key|auth|credential|^LOCKSTEP_URL_", re.IGNORECASE)

_read: list[str] = []
"""The variables that ${oc.env:…} has found, in order."""


class SecretsLoader(Loader):
    """Removes credentials before Hydra sees them, since it copies the config and overrides into files and names."""

    def load_configuration(self, config_name: str | None, overrides: list[str], *more: Any, **named: Any) -> DictConfig:
        config = super().load_configuration(config_name, list(map(secrets.stored_override, overrides)), *more, **named)
        for (*parents, key), text in list(_urls(OmegaConf.to_container(config), ())):
            if parents[:2] != ["hydra", "overrides"] and (stored := secrets.without_credentials(text)) != text:
                reduce(getitem, parents, config)[key] = stored
        job: Any = OmegaConf.to_container(config.hydra.job)
        config.hydra.job.override_dirname = job["override_dirname"].replace("${", "{")  # Keep it as typed, unresolved.
        for name in job["env_copy"]:
            config.hydra.job.env_set[name] = secrets.reference(name)
        return config


def _urls(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(node, dict | list):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _urls(item, (*path, key))
    elif isinstance(node, str) and "://" in node and path[-1] != "override_dirname":
        yield path, node


def variable(name: str, *default: Any) -> str | None:
    """The ${oc.env:…} resolver."""
    if os.environ.get(name):
        _read.append(name)
        secrets.reference(name)
    return template.environment_variable(name, *default)


def resolved(composed: DictConfig) -> Config:
    """Resolve a config, keeping references to environment variables.

    Even numbers stay references here, so that a schema can tell them from quoted ones. `settled` fills them in later.
    """
    config = {}
    for key in (str(key) for key in composed if key != "hydra"):
        _read.clear()
        value = composed[key]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        limits.check_depth(key, value)
        config[key] = user_files.as_plain(key, _with_references(composed, key, key, ()) if _read else value)
    return secrets.map_text(secrets.without_credentials, config)


def _with_references(parent: Any, name: Any, key: str, outer: Collection[str]) -> Any:
    """Resolve settings one at a time, to see which variables each uses. `outer` are those that its parent used."""
    _read.clear()
    value, read = parent[name], set(_read)
    if isinstance(value, DictConfig | dict):
        return {one: _with_references(value, one, f"{key}.{one!s}", {*outer, *read}) for one in value}
    if isinstance(value, ListConfig | list | tuple):
        return [_with_references(value, one, f"{key}.{one}", {*outer, *read}) for one in range(len(value))]
    # The cluster and ${replicas:} have read the counts already.
    if not isinstance(value, str) or key.endswith("_target_") or key in COUNTS:
        return value
    texts = {os.environ[one]: one for one in read}
    if value in texts:
        return secrets.reference(texts[value])
    hidden = [text for text in texts if not secrets.is_plain(text)]
    if os.path.exists(os.path.expanduser(value)) or not (hidden or any(value in os.environ[one] for one in outer)):
        return value
    if found := sorted((text for text in hidden if text in value), key=len, reverse=True):
        return re.sub("|".join(map(re.escape, found)), lambda text: secrets.reference(texts[text[0]]), value)
    # A resolver has transformed the value, for example to base64.
    return value if secrets.is_plain(value) else secrets.moved(DERIVED + re.sub(r"\W", "_", key).upper(), value)


def settled(value: Any, key: str = "") -> Any:
    """Replace the references whose values are not secret by those values."""
    if isinstance(value, dict):
        return {name: settled(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    is_own = NEVER_SECRET.fullmatch(key)
    known = {name: text for name, text in secrets.variables(value).items() if is_own or _is_plain(name, text)}
    return secrets.map_text(partial(secrets.REFERENCE.sub, lambda found: known.get(found[1], found[0])), value)


def _is_plain(name: str, text: str) -> bool:
    return secrets.is_plain(text) and not name.startswith(secrets.MOVED_FROM_URL)


def checksums(config: Config) -> dict[str, str]:
    """A checksum of each variable that may affect the result. Credentials have none, since they may be renewed."""
    if not secrets.names_in(config):
        return {}
    return {
        name: _checksum(name, text)
        for key, value in experiment_settings(config).items()
        for name, text in sorted(secrets.variables(value).items())
        if not (CREDENTIAL.search(name) or CREDENTIAL.search(key))
    }


@lru_cache
def _checksum(name: str, text: str) -> str:
    """Long enough to detect a change, but too short and too slow to recover the value from."""
    return hashlib.scrypt(os.fsencode(text), salt=name.encode(), n=2**14, r=8, p=1, dklen=2).hex()
