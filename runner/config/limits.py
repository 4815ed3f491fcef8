"""Limits on a config's size. A larger one is refused, since it would hang or exhaust the memory or the stack."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from runner.errors import InputError

MAX_DEPTH = 64  # OmegaConf exhausts Python's stack at about 70.
MAX_ALIASED_VALUES = 10_000
MAX_INTERPOLATIONS = 5_000
CHARACTERS_PER_INTERPOLATION = 200  # A long result counts as several.
MAX_REPLICAS = 100_000
MAX_SLICES = 1_000_000
MAX_JOBS = 100_000
MAX_SAMPLES = 100
MAX_THREADS = MAX_LOADER_WORKERS = MAX_SERVERS = 1024
MAX_LAYERS = 10_000
MAX_WIDTH = 10_000_000
MAX_TIMEOUT = 1e9  # 31 years. A longer timeout is reduced to this, since it would overflow the system's timers.

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


@dataclass
class _Extent:
    """The size of a YAML node once its aliases are expanded."""

    values: int = 1
    depth: int = 0


def check_yaml(name: str, text: str) -> None:
    """Refuse YAML that is too deep or expands too far. Reading parser events avoids recursion and expansion."""
    anchors: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = []
    aliased = 0
    for event in _events(text):
        place = f"Line {event.start_mark.line + 1} of {name}"
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, _Extent(depth=1)))
            node = _Extent(values=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, node = unclosed.pop()
            anchors[anchor] = node
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise InputError(f"{place} puts *{event.anchor} inside itself. Remove that alias.")
            node = anchors.get(event.anchor, _Extent())
            if (aliased := aliased + node.values) > MAX_ALIASED_VALUES:
                raise InputError(
                    f"{place} brings the values that aliases repeat to more than {MAX_ALIASED_VALUES:,}.\n"
                    "Use fewer aliases of aliases, or keep large data in a file that your code reads."
                )
        else:
            node = _Extent()
        if len(unclosed) + node.depth > MAX_DEPTH:
            raise InputError(f"{place} {TOO_DEEP}. Flatten it.")
        if unclosed:
            parent = unclosed[-1][1]
            parent.values, parent.depth = parent.values + node.values, max(parent.depth, node.depth + 1)


def check_depth(key: str, value: Any) -> None:
    """Refuse a resolved setting that overrides, packages or interpolations have nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nodes = [node for node in level if isinstance(node, dict | list)]
        if not nodes:
            return
        level = [child for node in nodes for child in (node.values() if isinstance(node, dict) else node)]
    raise InputError(f"{key} {TOO_DEEP}. Flatten it.")


def _events(text: str) -> Any:
    # Invalid YAML is left to the real parse, whose message names the file.
    with suppress(yaml.YAMLError):
        yield from yaml.parse(text, yaml.SafeLoader)
