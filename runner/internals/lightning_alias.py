"""Making `import lightning` give the contents of `pytorch_lightning`.

The two packages each hold a copy of every class, and a Trainer accepts only its own. The alias costs nothing until it
is used.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

TOP = "lightning"
ALIASES = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
EXPORTS = {
    "lightning.pytorch": ("Trainer", "LightningDataModule", "LightningModule", "Callback", "__version__"),
    "lightning.fabric": ("Fabric", "seed_everything"),
}


class _Alias:
    """A finder and loader of modules, and a finder of distributions."""

    replaces_installed = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == TOP:
            return self._top()
        real = _real_name(name)
        if real and self.is_in_use() and (real in sys.modules or find_spec(real)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if real := _real_name(module.__name__):
            sys.modules[module.__name__] = import_module(real)
            return
        exports = {name: getattr(import_module(part), name) for part, names in EXPORTS.items() for name in names}
        vars(module).update(exports, __all__=list(exports))

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Report pytorch-lightning's version for `lightning`, since that is the code that an import gets."""
        if getattr(context, "name", None) != TOP or not (self.is_in_use() or self._top()):
            return []
        from importlib.metadata import distributions

        return list(distributions(name="pytorch-lightning", path=context.path))

    def is_in_use(self) -> bool:
        return getattr(sys.modules.get(TOP), "__loader__", None) is self

    def _top(self) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        found = next(filter(None, (finder.find_spec(TOP, None) for finder in others)), None)
        if found and found.origin and not (self.replaces_installed and _is_lightnings(found.origin)):
            return None
        spec = ModuleSpec(TOP, self, origin=found and found.origin)  # type: ignore[arg-type]
        spec.has_location = spec.origin is not None
        # Its other parts, such as lightning.data, or the files in a user's folder of this name.
        spec.submodule_search_locations = list(found.submodule_search_locations or ()) if found else []
        return spec


_alias = _Alias()


def alias_if_missing() -> None:
    """Alias `lightning` only if it is not installed, for a user's program whose own Trainer needs the real one."""
    if _alias not in sys.meta_path:
        sys.meta_path.insert(0, _alias)


def alias_always() -> None:
    """Alias `lightning` even if it is installed, for a training process."""
    alias_if_missing()
    _alias.replaces_installed = True
    if _is_lightnings(getattr(sys.modules.get(TOP), "__file__", None)):  # By a sitecustomize module, for one.
        for name in [name for name in sys.modules if name.partition(".")[0] == TOP]:
            del sys.modules[name]


@contextmanager
def alias_withdrawn_afterwards() -> Iterator[None]:
    """Remove the alias after the block, unless code was imported through it, which may import more later."""
    try:
        yield
    finally:
        if _alias in sys.meta_path and not _alias.is_in_use():
            sys.meta_path.remove(_alias)


def _is_lightnings(file: str | None) -> bool:
    """Whether the file belongs to the real package, rather than a user's own lightning.py."""
    return file is not None and os.path.isfile(os.path.join(os.path.dirname(file), "pytorch", "core", "module.py"))


def _real_name(name: str) -> str | None:
    package = ".".join(name.split(".")[:2])
    return ALIASES[package] + name.removeprefix(package) if package in ALIASES else None
