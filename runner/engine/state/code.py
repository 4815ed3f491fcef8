"""Telling a user's code from a library's, and which names a function uses."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import CodeType
from typing import Any

STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def comes_from(thing: Any, *packages: str) -> bool:
    """Whether a class or a function is defined in one of these packages."""
    return f"{getattr(thing, '__module__', '')}.".startswith(tuple(f"{package}." for package in packages))


@cache
def is_users(module: str | None) -> bool:
    """Whether a module is part of the user's project, rather than of Python, an installed library or Lockstep."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if not isinstance(file, str) or package == "runner":
        return False
    path = Path(file)
    if path.is_relative_to(STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(part.stem == package and _is_installed(part) for part in (path, *path.parents))


@cache
def _is_installed(top: Path) -> bool:
    """Whether the package was installed here, as by `pip install --target`, which leaves a RECORD beside it."""
    records = (one.read_text("RECORD") or "" for one in distributions(path=[str(top.parent)]))
    return any(line.startswith((f"{top.name}/", f"{top.name},")) for text in records for line in text.splitlines())


@cache
def names_used(code: CodeType) -> list[str]:
    """The globals and attributes that the code and its inner functions read or write."""
    return list(dict.fromkeys(name for part in _with_inner(code) for name in part.co_names))


def names_read(code: CodeType) -> set[str]:
    reads = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
    return {one.argval for part in _with_inner(code) for one in dis.get_instructions(part) if one.opname in reads}


def texts(code: CodeType) -> set[str]:
    """Its string constants, which include the keys of the dicts that it builds."""
    constants = [one for part in _with_inner(code) for one in part.co_consts]
    return {text for one in constants for text in (one if type(one) is tuple else [one]) if type(text) is str}


def branches(code: CodeType) -> set[str]:
    """The kinds of its instructions that compare values or jump on one."""
    kinds = {one.opname for part in _with_inner(code) for one in dis.get_instructions(part)}
    return {kind for kind in kinds if kind == "COMPARE_OP" or kind.endswith(("IF_TRUE", "IF_FALSE"))}


def names_written(code: CodeType) -> set[str]:
    return {
        one.argval for part in _with_inner(code) for one in dis.get_instructions(part) if one.opname == "STORE_ATTR"
    }


def loads_argument(function: Callable[..., Any], position: int) -> bool:
    """Whether it may use the argument at `position`, counted after `self` in a bound method."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    position += inspect.ismethod(function)
    # Beyond the named ones, it is among the *arguments, which follow those that only a keyword gives.
    position = position if position < code.co_argcount else code.co_argcount + code.co_kwonlyargcount
    name = code.co_varnames[position : position + 1]
    return any(
        one.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "STORE_FAST_LOAD"))
        and set(name) & set(one.argval if isinstance(one.argval, tuple) else [one.argval])
        for one in dis.get_instructions(code)
    )


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
