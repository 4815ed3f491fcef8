"""Hydra's and OmegaConf's errors, reworded to name the key and the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import (
    InterpolationResolutionError,
    MissingMandatoryValue,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)
from yaml import YAMLError

from runner.config.composition.user_files import ADD_HEADER
from runner.config.limits import CHARACTERS_PER_INTERPOLATION, MAX_INTERPOLATIONS, TOO_DEEP
from runner.config.secrets import concealed
from runner.config.trainer_keys import equivalent
from runner.errors import InputError, suggest
from runner.internals.hydra import Loader, watched_interpolations

EXTRAS = {"hydra/launcher/submitit_slurm": "slurm", "hydra/sweeper/optuna": "optuna"}
_FAULTS = (HydraException, OmegaConfBaseException, YAMLError, ValueError, RecursionError)


class _TooMany(InterpolationResolutionError):
    """Too many interpolations. OmegaConf passes this type of error on, and adds the key."""


@contextmanager
def explained(loader: Loader) -> Iterator[None]:
    """Reword errors and limit interpolations, while one config is composed or resolved.

    OmegaConf resolves a value again at each use, so a few lines can cause billions of interpolations.
    """
    resolved = 0

    def count(text: str, result: Any) -> None:
        nonlocal resolved
        resolved += text.count("${") + len(str(result)) // CHARACTERS_PER_INTERPOLATION
        if resolved > MAX_INTERPOLATIONS:
            raise _TooMany(f"it takes the config past {MAX_INTERPOLATIONS:,} interpolations")

    try:
        with reworded(loader), watched_interpolations(count):
            yield
    except OSError as error:
        if error.filename is None:
            raise
        name = str(error.filename)[:200]
        raise InputError(f"The config {name} cannot be read: {error.strerror}.") from error


@contextmanager
def reworded(loader: Loader) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise InputError(concealed(_explain(error, loader))) from error


def _explain(error: Exception, loader: Loader) -> str:
    text = str(error).strip()
    if _ran_out_of_stack(error):
        return (
            f"The config {TOO_DEEP}, or contains itself through an interpolation or a defaults list.\n"
            "Flatten it, or break the cycle."
        )
    if isinstance(error, InterpolationResolutionError):
        remedy = "Name a setting that exists, or write \\${ to keep ${ as text."
        if isinstance(error, _TooMany):
            remedy = "Each use of a value resolves its ${…} again, and a long result counts as several. Use fewer."
        elif isinstance(error, UnsupportedInterpolationType):
            remedy = "Register that resolver in conf/resolvers.py, or in a resolvers.py in your --config-dir."
        return f"{error.full_key or 'A value'} cannot be resolved: {text.splitlines()[0]}.\n{remedy}"
    if isinstance(error, MissingConfigException) and (extra := EXTRAS.get(str(error.missing_cfg_file))):
        choice = "=".join(str(error.missing_cfg_file).rsplit("/", 1))
        return (
            f"{choice} needs a Hydra plugin that is not installed.\nIn Lockstep's folder, run: pip install '.[{extra}]'"
        )
    if isinstance(error, MissingConfigException) and (file := loader.misnamed(str(error.missing_cfg_file))):
        return f"{file} is not read, since Hydra takes only files that end in .yaml. Rename it."
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        near = get_close_matches(name, error.options, n=1)
        guess = f"Did you mean {group}={near[0]}? " if near else ""
        return f"{group}={name} is not a choice. {guess}The choices are: {', '.join(error.options)}."
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no value. Set it with {error.full_key}=…."
    if isinstance(error, OverrideParseException):
        return (
            f"{error.override!r} is not an override. Write key=value, and quote a value with spaces or punctuation, "
            f"as in \"logger.name='a (b)'\".\n{text.splitlines()[0]}"
        )
    if match := re.match(
        r"In '([^']+)': Could not override '([\w/]+)@\w+\.[\w.]+'\.\s+Did you mean to override \2\?", text
    ):
        return f"{match[1]}.yaml cannot choose the {match[2]}, since it applies only to its own group.\n{ADD_HEADER}"
    if match := re.match(r"Could not override '([^']+)'\.\s+To append to your config use", text):
        return _unknown_key(match[1], loader)
    if re.search(r"Could not override 'trainer'\..*No match in the defaults list", text, re.DOTALL):
        return (
            "trainer is not a config group here. Leave out trainer=NAME, or a recipe's '- override /trainer: NAME'.\n"
            "Set the keys themselves, such as trainer.max_epochs=10 or trainer.accelerator=gpu."
        )
    if match := re.match(r"Could not override '([^']+)'\.(.*)No match in the defaults list", text, re.DOTALL):
        return f"{match[1]} is not in the defaults list. Add it with +{match[1]}=NAME.\n{match[2].strip()}".strip()
    if isinstance(error, YAMLError):
        return f"A config file is not valid YAML: {text}"
    cause = error.__cause__
    text = f"{text}\n{cause}" if isinstance(cause, OmegaConfBaseException) else text
    return re.sub(r"\n\s+(object_type|reference_type)=.*", "", text.split("\nConfig search path:")[0]).strip()


def _ran_out_of_stack(error: BaseException | None) -> bool:
    """Hydra and OmegaConf wrap a RecursionError in errors of their own."""
    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, RecursionError):
        seen.add(id(error))
        error = error.__context__
    return isinstance(error, RecursionError)


def _unknown_key(key: str, loader: Loader) -> str:
    if message := equivalent(key):
        return message
    valid = {*loader.list_groups(""), *_keys(OmegaConf.to_container(loader.latest), "")}
    valid = {name for name in valid if not name.endswith("_")}  # Such as _target_.
    if not key.startswith("hydra"):
        valid = {name for name in valid if not name.startswith("hydra")}
    parent, _, leaf = key.rpartition(".")
    siblings = {name.rpartition(".")[2] for name in valid if name.rpartition(".")[0] == parent}
    choice = loader.latest_choices.get(parent)
    start = f"{key} is not a setting" + (f" of {parent}={choice}." if choice else ".")
    prefix = f"{parent}." if parent else ""
    if near := get_close_matches(leaf, siblings, n=1, cutoff=0.7):
        return f"{start} Did you mean {prefix}{near[0]}?"
    if moved := [name for name in sorted(valid) if name.endswith(f".{leaf}")]:
        return f"{start} Did you mean {moved[0]}?"
    if siblings and parent and not get_close_matches(key, valid, cutoff=0.85):
        return f"{start} Its settings are: {', '.join(prefix + name for name in sorted(siblings))}."
    if choice and not siblings:
        return f"{start} That choice has no settings."
    return f"{start} {suggest(key, valid if get_close_matches(key, valid) else siblings)}"


def _keys(node: Any, prefix: str) -> Iterator[str]:
    if isinstance(node, dict):
        for name, value in node.items():
            yield f"{prefix}{name}"
            yield from _keys(value, f"{prefix}{name}.")
