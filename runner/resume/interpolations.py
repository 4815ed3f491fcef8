"""Restoring ${…} in a stored config, which is resolved, so that settings which depend on an override follow it."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import yaml

from runner.config.composition.chosen import interpolations, is_read
from runner.config.composition.environment import DERIVED
from runner.config.identity import is_layout, key_of
from runner.config.secrets import is_plain, map_text, names_in, revealed, without_credentials
from runner.contracts import Config
from runner.records.folder import CONFIG, StoredRun

COMPOSED = f".hydra/{CONFIG}"
READ = re.compile(r"\$\{\s*(?:oc\.[\w.]+(?<!oc\.env):\s*)?(\.*)([\w.\[\]]+)\s*[,}]")
# An experiment derived from its first layout, such as a scaled batch, must not follow a new layout.
PLACEMENT = ("trainer.nodes", "trainer.devices", "trainer.accelerator", "strategy", "cluster")


def in_force(stored: StoredRun, overrides: Sequence[str]) -> Config:
    """The run's interpolations by key, except those that a resume or these overrides have replaced."""
    found = stored.summary.get("interpolations")
    if found is None:  # Until release 0.3, only Hydra's copy of the config had them.
        with suppress(OSError, yaml.YAMLError):
            found = interpolations(yaml.safe_load((stored.path / COMPOSED).read_bytes()))
    later = [key_of(item) for command in (*stored.summary.get("resumes", ()), overrides) for item in command]
    found = map_text(without_credentials, found or {})
    return {key: text for key, text in found.items() if not is_read(key, later)}


def restore(config: Config, known: Config, overrides: Sequence[str]) -> None:
    """Put back those of the `known` interpolations that depend on an override, or whose result was not stored."""
    places = {key: place for key in known if (place := _place(config, key))}
    unstored = {key: names_in(node[name]) for key, (node, name) in places.items()}
    typed = set(map(key_of, overrides))
    again = {key for key in places if any(name.startswith(DERIVED) for name in unstored[key])}
    # Release 0.2 stored a variable's value. If the variable still has it, use a reference so that a rerun does not copy
    # it.
    stored = {key: node[name] for key, (node, name) in places.items() if isinstance(node[name], str)}
    again |= {key for key, text in stored.items() if known[key] != text == revealed(known[key]) and not is_plain(text)}
    again |= {key for key in places if is_layout(key, config) and _reads(key, known, typed)}
    if "resume_step" in typed:  # Paths inside the old run's folder must move to the new one.
        again |= {key for key in places if is_layout(key, config) and "${hydra:" in str(known[key])}
    typed = {key for key in typed if not is_read(key, PLACEMENT)}
    while True:
        more = {key for key in places if _reads(key, known, typed | again)}
        # A resolver must be given a variable's text, and not the reference to it.
        more |= {key for key in places if unstored[key] and any(_reads(one, known, [key]) for one in again)}
        if more <= again:
            break
        again |= more
    for key in again:
        node, name = places[key]
        node[name] = known[key]


def _reads(key: str, known: Config, sources: Collection[str]) -> bool:
    for dots, path in READ.findall(str(known[key])):
        parents = key.split(".")[: -len(dots)] if dots else []
        if is_read(".".join([*parents, *filter(None, re.split(r"[.\[\]]", path))]), sources):
            return True
    return False


def _place(config: Config, key: str) -> tuple[Config, str] | None:
    node: Any = config
    *parents, name = key.split(".")
    for parent in parents:
        node = node.get(parent) if isinstance(node, dict) else None
    return (node, name) if isinstance(node, dict) and name in node else None
