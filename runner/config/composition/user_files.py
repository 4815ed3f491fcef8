"""The user's config files: catching mistakes that YAML or Hydra would explain badly, and running resolvers.py."""

import re
import runpy
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from runner.config import limits
from runner.config.schema import Root
from runner.config.validate import GROUPS
from runner.errors import InputError
from runner.internals.hydra import Loader, resolvers_replaced
from runner.internals.lightning_alias import alias_if_missing
from runner.text import first_few

ADD_HEADER = "Make this its first line: # @package _global_"
RECIPE_GROUPS = ("experiment", "debug")
OURS = {*Root.model_fields, *GROUPS, "hydra"}
_WIDE_SPACE = r"[^\S \t]"
_MISTAKES = {
    r"```": "is a Markdown code fence. Remove it, and the other one",
    r" *\t\s*[^\s#]": "is indented with a tab, which YAML does not allow. Use spaces",
    rf"[ -]*+([\w./@ -]+: *)?{_WIDE_SPACE}": "has a no-break space, as text from a web page may. Type a plain one",
}


def check_text(name: str, text: str) -> None:
    limits.check_yaml(name, text)
    quoted: set[int] = set()
    with suppress(yaml.YAMLError):  # The real parse reports it, unless one of the slips is its cause.
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.ScalarEvent) and event.style and event.start_mark and event.end_mark:
                quoted.update(range(event.start_mark.line + 1, event.end_mark.line + bool(event.end_mark.column)))
    for number, line in enumerate(text.split("\n")):
        for pattern, fault in _MISTAKES.items():
            if number not in quoted and re.match(pattern, line):
                raise InputError(f"Line {number + 1} of {name} {fault}.")


def unused_settings(composed: DictConfig, loader: Loader) -> Iterator[str]:
    """Warn of files whose settings end up where nothing reads them. For a recipe this is an error."""
    for path, package, file in loader.latest_user_files():
        if not isinstance(file.config, DictConfig):
            continue
        name = f"{file.path.partition('://')[2]}/{path.removesuffix('.yaml')}.yaml"
        keys, is_recipe = list(map(str, file.config)), path.partition("/")[0] in RECIPE_GROUPS
        settings = [key for key in keys if key in list(composed) and key != package]
        if is_recipe and not keys and not file.defaults_list:
            yield f"{name} is empty, so it changes no setting."
        elif not package:
            _refuse_dotted_keys(name, keys)
        elif settings and "_target_" not in keys and _is_misplaced(package, file.header["package"], composed):
            text = f"{name} sets {first_few(settings)} under {package}, where nothing reads it.\n{ADD_HEADER}"
            if is_recipe:
                raise InputError(text)
            yield text


def _refuse_dotted_keys(name: str, keys: list[str]) -> None:
    for key in keys:
        group, _, rest = key.partition(".")
        if rest and group in OURS:
            raise InputError(f"{name} has the key {key}, and a file takes no dotted keys. Nest {rest} under {group}.")


def _is_misplaced(package: str, header: str | None, composed: DictConfig) -> bool:
    """Whether a missing or misspelt header has put a file's settings under a top-level key that nothing reads."""
    if "." in package or package in OURS - {"debug"} or (header and "global" not in header.lower()):
        return False
    return not re.search(rf"\$\{{[^}}]*\b{re.escape(package)}\b", str(OmegaConf.to_container(composed)))


def register_resolvers(folder: Path) -> None:
    """Run the resolvers.py of a config folder, which registers the user's own ${name:…} resolvers."""
    if not (file := folder / "resolvers.py").is_file():
        return
    alias_if_missing()
    try:
        with resolvers_replaced():  # One process may compose many times.
            runpy.run_path(str(file))
    except Exception as error:  # The user's code may fail in any way.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}," if lines else file
        raise InputError(
            f"{place} fails with {type(error).__name__}: {error}\n"
            "It is run before the config is read, to register resolvers. Fix it, or give it another name."
        ) from error


def as_plain(key: str, value: Any) -> Any:
    """Convert a resolved value to plain data. A resolver may return anything, but a config is stored as text."""
    if isinstance(value, dict):
        return {name: as_plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(f"{key}.{number}", item) for number, item in enumerate(value)]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise InputError(
        f"{key} resolves to a {type(value).__name__}, which a run cannot store.\n"
        "Return numbers, text, lists or mappings from a resolver, and build an object with a _target_."
    )
