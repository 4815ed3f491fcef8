"""Building the object that a `_target_` node describes."""

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from runner.config.secrets import concealed, map_text, revealed
from runner.contracts import Config
from runner.errors import InputError, suggest
from runner.internals.hydra import mappings_passed_as
from runner.internals.lightning_alias import alias_if_missing

HYDRA_KEYS = frozenset({"_target_", "_partial_", "_recursive_", "_convert_", "_args_"})
# The engine reads these keys from a plugin's node, and does not pass them to the plugin.
READ_BY_THE_ENGINE = ("task.monitor_mode", "logger.log_samples", "cluster.trusted_network", "optimizer.groups")


def escaped(value: Any) -> Any:
    """`value`, written so that OmegaConf reads every string in it as text."""
    # Backslashes are special only just before a ${, so those are doubled, and one more escapes the ${ itself.
    return map_text(partial(re.sub, r"(\\*)\$\{", r"\1\1\\${"), value)


def locate(key: str, node: Config) -> Callable[..., Any]:
    """Import the node's `_target_`."""
    target = node["_target_"]
    alias_if_missing()
    try:
        found = get_object(target)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if not isinstance(cause, ImportError | AttributeError | ValueError):
            raise cause from None  # The module was found, and its own code failed.
        raise InputError(
            f"{key}._target_={target} cannot be imported: {cause}\n"
            "Give the full dotted name of a class or function that is installed, or is in the working folder."
        ) from error
    if not callable(found):
        raise InputError(f"{key}._target_={target} is a {type(found).__name__}. Name a class or a function.")
    return found


def parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # Some built-in callables have no signature.
        return {}


def prepare(key: str, node: Config) -> Callable[..., Any]:
    """The node's target with its settings bound. `key` is the node's key in the config, for messages."""
    node = {name: value for name, value in node.items() if f"{key}.{name}" not in READ_BY_THE_ENGINE}
    accepted = parameters(target := locate(key, node))
    if accepted and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for name in node:
            if name not in accepted and name not in HYDRA_KEYS:
                remedy = suggest(name, accepted, f"{key}.")
                raise InputError(f"{key}.{name} is not an argument of {node['_target_']}. {remedy}")
    try:
        # Escaped twice, since instantiate resolves the node in place and again as it reads each value.
        with _mappings_for(target):
            return instantiate({"_convert_": "all", **escaped(escaped(revealed(node, key))), "_partial_": True})
    except InstantiationException as error:
        raise InputError(concealed(f"{key} cannot be built: {error}")) from error


def _mappings_for(target: Any) -> AbstractContextManager[None]:
    """Pass nested configs to a Lightning class as AttributeDicts, since code for Hydra reads them by attribute."""
    if not any(kind.__name__ == "HyperparametersMixin" for kind in getattr(target, "__mro__", ())):
        return nullcontext()
    from lightning_fabric.utilities.data import AttributeDict

    return mappings_passed_as(AttributeDict)


def build(key: str, node: Config, **offered: Any) -> Any:
    """Call the node's target. An `offered` value is passed if the target takes it and the node does not set it."""
    accepted = parameters(locate(key, node))
    taken = {name: value for name, value in offered.items() if name in accepted and node.get(name) is None}
    required = [
        name
        for name, parameter in accepted.items()
        if parameter.default is parameter.empty
        and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    for name in required[len(node.get("_args_", ())) :]:
        if name not in node and name not in taken:
            raise InputError(f"{node['_target_']} needs the argument {name}. Set it with +{key}.{name}=….")
    return prepare(key, node)(**taken)
