"""Finding installed plugins: packages that name a folder of config groups in an entry point.

A plugin's code is not imported until a config names a `_target_` in it, so a broken one cannot stop other runs.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from runner.config.schema import Schema
from runner.errors import InputError

GROUP = "lockstep.plugins"


@dataclass(frozen=True)
class Plugin:
    distribution: str
    package: str
    folder: Path | None
    """None if the entry point names no folder."""

    def owns(self, target: str) -> bool:
        return target.partition(".")[0] == self.package.partition(".")[0]

    def schemas(self) -> dict[str, type[Schema]]:
        if self.folder is None or not any((self.folder / name).exists() for name in ("schemas.py", "schemas")):
            return {}
        try:
            found = dict(import_module(f"{self.package}.schemas").SCHEMAS)
            for target, schema in found.items():
                if not (isinstance(schema, type) and issubclass(schema, Schema) and self.owns(target)):
                    raise TypeError(f"{target} must lie in the plugin, and map to a runner.config.schema.Schema")
        except Exception as error:  # The plugin's own code may fail in any way.
            raise InputError(
                f"The plugin {self.distribution} is broken: {self.package}.schemas.SCHEMAS cannot be read "
                f"({type(error).__name__}: {error}).\nFix or upgrade it, or choose configs that do not use it."
            ) from error
        return found


def installed() -> list[Plugin]:
    """All plugins, sorted by distribution name so that the order is the same on every host."""
    found: dict[str, list[Plugin]] = {}
    for path in _declaring_folders():
        from importlib.metadata import PathDistribution

        distribution = PathDistribution(path)
        name = distribution.metadata["Name"] or path.stem
        try:
            packages = sorted({point.value for point in distribution.entry_points.select(group=GROUP)})
        except (TypeError, ValueError):
            packages = ["(unreadable)"]
        found.setdefault(name, [Plugin(name, package, _folder(package)) for package in packages])
    return [plugin for name in sorted(found) for plugin in found[name]]


def broken(plugins: Sequence[Plugin]) -> list[str]:
    return [
        f"The plugin {plugin.distribution} is ignored: its {GROUP} entry point names {plugin.package}, which is not an "
        f"installed package. Install it again, or run: pip uninstall {plugin.distribution}"
        for plugin in plugins
        if plugin.folder is None
    ]


def check_source(config: str, user: Sequence[Path], plugins: Sequence[Plugin], built_in: Path) -> str | None:
    """Refuse a config, such as model/wide, that two plugins offer. Return a warning if it hides a built-in one."""
    file, shown = f"{config.removesuffix('.yaml')}.yaml", "=".join(config.rsplit("/", 1))
    names = [plugin.distribution for plugin in plugins if plugin.folder and (plugin.folder / file).is_file()]
    if not names or any((folder / file).is_file() for folder in user):
        return None
    if len(names) > 1:
        raise InputError(
            f"{shown} is offered by the plugins {' and '.join(names)}.\n"
            f"Uninstall all but one, or copy the file that you mean to conf/{file}."
        )
    if (built_in / file).is_file():
        return f"{shown} comes from the plugin {names[0]}, which hides the built-in one."
    return None


def _declaring_folders() -> Iterator[Path]:
    """The metadata folders that mention our group. `entry_points()` would parse those of every distribution."""
    for entry in sys.path:
        with suppress(OSError):
            for name in os.listdir(entry or "."):
                if name.endswith((".dist-info", ".egg-info")):
                    with suppress(OSError), open(os.path.join(entry, name, "entry_points.txt"), "rb") as file:
                        if f"[{GROUP}]".encode() in file.read():
                            yield Path(entry, name)


def _folder(package: str) -> Path | None:
    """A package's folder. Only the top package is looked up, since importing the parents may import torch."""
    top, *rest = package.split(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = find_spec(top)
    places = [Path(root, *rest).absolute() for root in (spec and spec.submodule_search_locations) or ()]
    return next((place for place in places if place.is_dir()), None)
