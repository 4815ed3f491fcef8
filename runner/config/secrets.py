"""Keeping the values of environment variables, and credentials in URLs, out of files, logs and loggers.

A job's config holds the reference ${oc.env:NAME} in place of such a value, and a URL's credentials are first moved into
a variable. The value is `revealed` only to the plugin that needs it, and is `concealed` again in whatever that plugin
prints or saves.
"""

import hashlib
import json
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from runner.errors import InputError

REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+)\}")
URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]{0,30}://)(?:(?P<login>[^/?\s]+)@)?(?P<address>[^/?\s](?:(?!::\w+://)[^?\s])*)"
    r"(?:\?(?P<query>(?:(?!::\w+://)\S)+))?"
)
# A value in an override: quoted, or bare up to the next special character of Hydra's grammar.
OVERRIDE_VALUE = re.compile(r"""(['"])((?:\\.|(?!\1)[^\\])*)\1|(?:\\.|\$\{[^}]*\}|[^,\[\]{}()'"\\])+""")
NUMBER_OR_BOOLEAN = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|null|", re.IGNORECASE)
BASE64_KEY = re.compile(r"[A-Za-z0-9+/=]{32,}")
MOVED_FROM_URL = "LOCKSTEP_URL_"
# Shorter text, as in ?format=csv, is too short to be a secret and would match all over a log.
MIN_LENGTH = 5

_names: set[str] = set()
"""The variables that this process's configs have referred to."""
_moved: dict[str, str] = {}
"""The variables that the current command has created."""


def reference(name: str) -> str:
    _names.add(name)
    return f"${{oc.env:{name}}}"


def names_in(value: Any) -> set[str]:
    return set(REFERENCE.findall(repr(value)))


def variables(value: Any) -> dict[str, str]:
    """The values of the set variables that `value` refers to. From now on those values are concealed."""
    _names.update(names := names_in(value))
    return {name: os.environ[name] for name in names if name in os.environ}


def map_text(change: Callable[[str], Any], value: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return type(value)((key, map_text(change, item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map_text(change, item) for item in value)
    return change(value) if isinstance(value, str) else value


def is_plain(text: str) -> bool:
    """Whether the text is a number, a boolean or a local path. Those are not secret, and runs are compared by them."""
    if NUMBER_OR_BOOLEAN.fullmatch(text) or os.path.exists(path := os.path.expanduser(text)):
        return True
    if text.startswith(("/", "./", "../", "~/")):
        return not BASE64_KEY.fullmatch(text)
    return "://" not in text and len(parts := Path(path).parts) > 1 and os.path.isdir(parts[0])


def revealed(value: Any, key: str | None = None) -> Any:
    """`value` with its references replaced. Given its config `key`, a variable that is not set is an error."""
    if key and isinstance(value, dict):
        return {name: revealed(item, f"{key}.{name}") for name, item in value.items()}
    known = variables(value)
    if key and (unset := " and ".join(sorted(names_in(value) - known.keys()))):
        again = f", or give {key} again" if unset.startswith("LOCKSTEP_") else ""
        raise InputError(
            f"{key}={value} needs {unset} in the environment, since a run stores no credentials and no text of "
            f"variables.\nSet {unset}{again}."
        )
    return map_text(partial(REFERENCE.sub, lambda found: known.get(found[1], found[0])), value) if known else value


def with_spelling_of(model: Any, value: Any) -> Any:
    """`value`, with the text of `model` wherever the two are equal once their references are replaced."""
    if isinstance(model, dict) and isinstance(value, dict):
        return {key: with_spelling_of(model.get(key), item) for key, item in value.items()}
    if isinstance(model, list) and isinstance(value, list) and len(model) == len(value):
        return list(map(with_spelling_of, model, value))
    is_same = isinstance(model, str) and (model == value or revealed(model) == revealed(value))
    return model if is_same else value


def concealed(value: Any) -> Any:
    """`value` with secrets turned back into references, for a message or a module's hyperparameters."""
    pattern, owners = _spellings(_known())
    return map_text(partial(pattern.sub, lambda found: reference(owners[found[0]])), value) if owners else value


def is_in(value: Any) -> bool:
    """Whether pickling the object would store a secret."""
    owners = _spellings(_known())[1]
    with suppress(Exception):  # Pickling may fail in any way, and then no file can hold the object.
        pickled = pickle.dumps(value) if owners else b""
        return any(os.fsencode(text) in pickled for text in owners)
    return False


def _known() -> frozenset[tuple[str, str]]:
    return frozenset((name, os.environ[name]) for name in tuple(_names) if name in os.environ)


@lru_cache(maxsize=1)
def _spellings(known: frozenset[tuple[str, str]]) -> tuple[re.Pattern[str], dict[str, str]]:
    """A pattern for each form in which a secret may be printed, and the variable that each form belongs to.

    A library may print a URL's parts separately, or escaped. Only long secrets are matched inside a word.
    """
    owners: dict[str, str] = {}
    for name, text in sorted(known):
        credentials = [text] * name.startswith(MOVED_FROM_URL)
        credentials += [part for url in URL.finditer(text) for part in url.group("login", "query") if part]
        parts = [text, *text.splitlines(), *credentials, *re.findall(r"[:=]([^&]+)", "&".join(credentials))]
        for part in (part for part in parts if len(part) >= MIN_LENGTH and not is_plain(part) and not is_plain(text)):
            owners |= dict.fromkeys((part, unquote(part), quote(part, safe=""), json.dumps(part)[1:-1]), name)
    words = (
        re.escape(one) if len(one) >= 2 * MIN_LENGTH else rf"(?<![^\W_]){re.escape(one)}(?![^\W_])"
        for one in sorted(owners, key=len, reverse=True)
    )
    return re.compile("|".join(words)), owners


def begin_command() -> None:
    """Forget the last command's variables, so that a URL's new password reuses the name and the config is unchanged."""
    _moved.clear()


def moved(name: str, text: str) -> str:
    """Store the text in a variable and return its reference.

    The name is numbered if this command has already used it.
    """
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    name = next(one for one in names if _moved.setdefault(one, text) == text)
    os.environ[name] = text
    return reference(name)


def without_credentials(text: str, is_escaped: bool = False) -> str:
    """Replace each URL's login and query by references. Any parameter of a query may be an access key."""

    def replace(url: re.Match[str]) -> str:
        scheme, login, address, query = url.groups()
        stem = MOVED_FROM_URL + hashlib.sha256(os.fsencode(address)).hexdigest()[:6].upper()

        def move(kind: str, part: str) -> str:
            return (
                part if "${" in part else moved(f"{stem}_{kind}", re.sub(r"\\(.)", r"\1", part) if is_escaped else part)
            )

        is_web = scheme.lower() in ("http://", "https://")
        if login and (is_web or ":" in login):  # In other schemes, a name without a password is a user or a container.
            login = move("LOGIN", login)
        is_glob = query and "=" not in query and (not is_web or "." in query)
        values = [pair.partition("=")[2] or pair for pair in query.split("&")] if query and not is_glob else []
        if any(len(value) >= MIN_LENGTH and value != "false" for value in values):
            query = move("QUERY", query)
        return f"{scheme}{f'{login}@' if login else ''}{address}{f'?{query}' if query else ''}"

    return URL.sub(replace, text) if "://" in text else text


def stored_override(override: str) -> str:
    """An override with references in place of credentials, which is safe to store and means the same to Hydra."""

    def replace(value: re.Match[str]) -> str:
        mark, quoted = value.groups()
        return mark + without_credentials(quoted) + mark if mark else without_credentials(value[0], is_escaped=True)

    return OVERRIDE_VALUE.sub(replace, override) if "://" in override else override
