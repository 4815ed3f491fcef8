"""The warnings module's private names."""

import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

_phrases: list[str] = []


def intercept(phrase: str, take: Callable[[str], None]) -> None:
    """For good, hand `take` each warning that holds `phrase`, whatever filters and handlers are set, now or later."""
    _phrases.append(re.escape(phrase))
    ours = ("always", re.compile(f".*({'|'.join(_phrases)})", re.DOTALL), Warning, None, 0)
    names = vars(warnings)

    def filters(_: ModuleType) -> list[Any]:
        """The interpreter reads this attribute for each warning, and follows the first filter that matches."""
        current = names["filters"]
        if current[:1] != [ours]:
            current[:] = [ours, *(other for other in current if other != ours)]
        return current

    attribute = property(filters, lambda _, value: names.update(filters=value))
    warnings.__class__ = type("Intercepted", (ModuleType,), {"filters": attribute})
    # This lies ahead of showwarning, which logging and catch_warnings replace.
    show = warnings._showwarnmsg  # type: ignore[attr-defined]
    names["_showwarnmsg"] = lambda shown: take(str(shown.message)) if phrase in str(shown.message) else show(shown)
