"""Private names and patches of Python's standard library: imports, warnings and interpreter shutdown."""

import atexit
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

# The idle threads of a pool never end by themselves.
JOIN_SECONDS = 1

_phrases: list[str] = []


def finish_interpreter() -> None:
    """Join threads and run exit handlers as Python does when a script ends, but keep the process alive."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(JOIN_SECONDS)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module `name`: now if it is imported, and otherwise when other code imports it."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


class _ImportHook:
    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec = find_spec(name)
        finally:  # The hook stays, since the caller may only be checking whether the module is installed.
            sys.meta_path.insert(position, self)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                self.callback(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@contextmanager
def deferring_scipy_signal() -> Iterator[None]:
    """Let torchmetrics be imported without scipy.signal, which takes a fifth of a run's start.

    torchmetrics imports it only to add the alias `hamming`. It gets a stand-in that has this name already, and that
    imports the real module if anything else is read from it.
    """
    name, scipy = "scipy.signal", import_module("scipy")

    def remove() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name], vars(scipy)["signal"]

    def read(attribute: str) -> Any:
        remove()
        return getattr(import_module(name), attribute)

    after_import(name, lambda signal: vars(signal).setdefault("hamming", signal.windows.hamming))
    stand_in = ModuleType(name)
    vars(stand_in).update(hamming=None, __file__=None, __getattr__=read)  # inspect reads every module's __file__.
    vars(scipy)["signal"] = sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        remove()


def watch_sources(is_watched: Callable[[str, Path], bool], on_import: Callable[[str, Path, bytes], None]) -> None:
    """Call `on_import` with the name, path and source of each watched module that is imported from now on."""
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = Path(loader.path).absolute()
        if not is_watched(name, path):
            return original(loader, name)
        source = loader.get_data(loader.path)
        on_import(name, path, source)
        # Cached bytecode is validated only by size and modification second, so it may not match this source.
        return loader.source_to_code(source, loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]


def intercept_warnings(phrase: str, take: Callable[[str], None]) -> None:
    """Permanently route each warning that contains `phrase` to `take`, whatever filters and handlers are set."""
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
