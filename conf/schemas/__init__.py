"""The settings of each built-in choice, by `_target_`. They are checked before torch is imported."""

from importlib import import_module
from pkgutil import iter_modules

from runner.config.schema import Schema

SCHEMAS: dict[str, type[Schema]] = {
    target: schema
    for module in iter_modules(__path__)
    for target, schema in import_module(f"{__name__}.{module.name}").SCHEMAS.items()
}
