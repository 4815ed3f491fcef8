"""Validating a composed config against its schemas, and reporting all errors together."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, reduce
from importlib import import_module
from operator import getitem
from typing import Any, get_args

from omegaconf import OmegaConf
from pydantic import BaseModel, ValidationError

from runner.config import secrets
from runner.config.build import HYDRA_KEYS
from runner.config.discovery import installed
from runner.config.schema import SWITCHES, Root, Schema
from runner.config.trainer_keys import equivalent
from runner.contracts import Config
from runner.errors import InputError, suggest
from runner.text import shown

GROUPS = ("model", "data", "task", "optimizer", "scheduler", "strategy", "sharding", "scaling", "cluster", "logger")
FOLDED_DATA = "data=table, image_folder, conversations, datasets, digits, mnist and fashion_mnist"
SPELT_VALUE = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|null|\[.*\]", re.IGNORECASE)
UNQUOTE = "Write it without quotes, or if it comes from ${oc.env:…}, put ${oc.decode:…} around that."


@cache
def schemas() -> dict[str, type[Schema]]:
    """The schema of each built-in `_target_`."""
    return import_module("runner.conf.schemas").SCHEMAS


def schema_of(target: str) -> type[Schema] | None:
    """A built-in schema, or that of the plugin in whose package `target` lies."""
    if target in schemas() or target.startswith("runner."):
        return schemas().get(target)
    offered = (plugin.schemas().get(target) for plugin in installed() if plugin.owns(target))
    return next(filter(None, offered), None)


def validated(config: Config) -> Config:
    """`config` with each value in its proper type. A node with an unknown `_target_` is checked when it is built."""
    faults: list[str] = []
    if isinstance(callbacks := config.get("callbacks"), dict) and "_listed_" in callbacks:  # From the command line.
        named = {name: node for name, node in callbacks.items() if name != "_listed_"}
        config = {**config, "callbacks": named | {str(n): node for n, node in enumerate(callbacks["_listed_"])}}
    result = {**config, **_checked(Root, config, "", faults)}
    for key in config.keys() - Root.model_fields.keys() - set(GROUPS):
        if near := get_close_matches(key, [*Root.model_fields, *GROUPS], n=1, cutoff=0.8):
            faults.append(f"{key} is not a setting. Did you mean {near[0]}?")
    for group in GROUPS:
        result[group] = _checked_group(group, config.get(group), faults)
    if faults:
        raise InputError("\n".join(faults))
    if isinstance(result["callbacks"], list):
        result["callbacks"] = {str(number): node for number, node in enumerate(result["callbacks"])}
    result["callbacks"] = {name: node for name, node in (result["callbacks"] or {}).items() if node is not None}
    for name, node in result["callbacks"].items():
        if "_target_" not in node:
            raise InputError(f"callbacks.{name} has no _target_. Set callbacks.{name}._target_ to a Callback class.")
    return result


def validated_group(group: str, node: Any) -> Config:
    faults: list[str] = []
    result = _checked_group(group, node, faults)
    if faults:
        raise InputError("\n".join(faults))
    return result


def _checked_group(group: str, node: Any, faults: list[str]) -> Config:
    if group == "logger" and not node:
        return {}
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        faults.append(
            f"{group} has no _target_. Choose one with {group}=NAME, or in a recipe's defaults list with "
            f"'- override /{group}: NAME'."
        )
        return {}
    kind = SWITCHES.get(group, Schema)
    if switches := {key: node[key] for key in kind.model_fields if key in node}:
        node = node | _checked(kind, switches, f"{group}.", faults)
    if schema := schema_of(node["_target_"]):
        settings = {key: value for key, value in node.items() if key not in (*HYDRA_KEYS, *switches)}
        node = {**node, **_checked(schema, settings, f"{group}.", faults)}
        for number, own in enumerate(() if faults or "groups" not in switches else node["groups"] or ()):
            merged = {key: value for key, value in (settings | own).items() if key != "match"}
            _checked(schema, merged, f"{group}.groups.{number}.", faults)
    return node


def _checked(schema: type[Schema], values: Config, prefix: str, faults: list[str]) -> Config:
    values = _with_typed_variables(schema, values) if secrets.names_in(values) else values
    try:
        return secrets.with_spelling_of(
            values, schema.model_validate(secrets.revealed(values)).model_dump(exclude_unset=True)
        )
    except ValidationError as error:
        faults.extend(map(secrets.concealed, _describe(schema, error, values, prefix)))
        return {}


def _with_typed_variables(schema: type[Schema], values: Config) -> Config:
    """Convert variables that a schema wants as a number, a boolean or a keyword. Those are not secret."""
    try:
        schema.model_validate(values)
    except ValidationError as error:
        refused = [one["input"] for one in error.errors() if one["type"].endswith(("_type", "literal_error"))]

        def typed(text: str) -> Any:
            if text not in refused or (found := secrets.revealed(text)) == text:
                return text
            return OmegaConf.from_dotlist([f"it={found}"]).it if secrets.NUMBER_OR_BOOLEAN.fullmatch(found) else found

        return secrets.map_text(typed, values)
    return values


def _describe(schema: type[BaseModel], error: ValidationError, values: Config, prefix: str) -> Iterator[str]:
    seen = set()
    for fault in error.errors():
        owner, path = _follow(schema, fault["loc"])
        key = prefix + ".".join(path)
        if key in seen:  # Each arm of a union reports the same value.
            continue
        seen.add(key)
        if fault["type"] == "extra_forbidden" and key in ("data.folds", "data.fold"):
            yield f"{key} is not a setting here. Folds are supported by {FOLDED_DATA}."
        elif fault["type"] == "extra_forbidden":
            stem = key.removesuffix(path[-1])
            remedy = suggest(path[-1], owner.model_fields, stem)
            yield equivalent(key) or f"{key} is not a setting here. {remedy}".rstrip()
        elif fault["type"] == "missing":
            yield f"{key} is missing. Set it with +{key}=…."
        elif fault["type"] == "model_type":
            example = f"{key}.{next(iter(owner.model_fields))}"
            yield f"{key}={shown(fault['input'])} is not valid. Set one of its keys, as in {example}=…."
        elif not path:
            yield fault["msg"].removeprefix("Value error, ")
        elif fault["input"] == "None":
            yield f'{key} cannot be the text "None". For no value, write null.'
        elif fault["type"].endswith("_type") and _spells_a_value(fault["input"]):
            yield f'{key} cannot be the text "{fault["input"]}". {UNQUOTE}'
        elif (field := owner.model_fields.get(path[-1])) and field.description:
            yield f"{key}={shown(reduce(getitem, path, values))} is not valid. It should be {field.description}."
        else:
            reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "It should")
            yield f"{key}={shown(fault['input'])} is not valid. {reason.rstrip('.')}{_example(fault['type'])}."


def _spells_a_value(text: Any) -> bool:
    """Whether it is a string that, without its quotes, would be a number, a boolean, a list or null."""
    return isinstance(text, str) and bool(SPELT_VALUE.fullmatch(text.strip()))


def _follow(schema: type[BaseModel], location: tuple[int | str, ...]) -> tuple[type[BaseModel], list[str]]:
    """The schema that owns the faulty setting, and the setting's path without pydantic's names of union arms."""
    path = []
    for part in map(str, location):
        path.append(part)
        annotation = schema.model_fields[part].annotation if part in schema.model_fields else None
        inner = [kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type)]
        inner = [kind for kind in inner if issubclass(kind, BaseModel)]
        if not inner:
            break
        schema = inner[0]
    return schema, path


def _example(kind: str) -> str:
    examples = {"int_type": "2", "float_type": "0.1", "bool_type": "true", "list_type": "[1,2]"}
    return f", such as {examples[kind]}" if kind in examples else ""
