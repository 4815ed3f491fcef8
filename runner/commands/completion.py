"""Tab completion: Hydra's, which knows only overrides, extended with the commands."""

import os
from collections.abc import Sequence
from contextlib import suppress

from runner.cli import COMMANDS
from runner.config.composition.compose import Composer
from runner.config.composition.explain import explained
from runner.errors import InputError

TAKE_ONLY_FOLDERS = ("compare", "runs")
TAKE_A_FOLDER_FIRST = ("evaluate", "rerun")


def complete(composer: Composer, overrides: Sequence[str]) -> None:
    """Serve --shell-completion. Where nothing is printed for a query, the shell offers file names."""
    if not any(item.startswith("query=") for item in overrides):
        composer.hydra.shell_completion(config_name=composer.config_name, overrides=list(overrides))
        return
    line = os.environ.get("COMP_LINE", "")
    *before, word = [*line.split(), ""] if line[-1:] in ("", " ") else line.split()
    words = before[1:]
    if not words:
        print(*(name for name in COMMANDS if name.startswith(word)), sep="\n")
    elif words[0] in TAKE_ONLY_FOLDERS or (words[0] in TAKE_A_FOLDER_FIRST and len(words) == 1):
        return
    if not word.startswith("-"):
        kept = [one for one in words if one in ("-m", "--multirun") or ("=" in one and not one.startswith("-"))]
        os.environ["COMP_LINE"] = " ".join(["lockstep", *kept, word])
        with suppress(InputError), explained(composer.loader):  # A line that is half typed is often wrong.
            composer.hydra.shell_completion(config_name=composer.config_name, overrides=list(overrides))
