"""The command line: `python -m runner [command] [overrides]`, or `lockstep` with the same arguments."""

import gc
import os
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from runner.errors import InputError, RunError, is_full_disk, suggest, unwritable
from runner.launch.local.spawner import Spawner
from runner.records.terminal.streams import tolerant_streams
from runner.text import program

COMMANDS = ("plan", "verify", "compare", "evaluate", "doctor", "runs", "rerun", "export")


@tolerant_streams()
def main(arguments: Sequence[str]) -> int:
    # Importing and composing make many objects and little garbage, so frequent collections only delay the answer.
    gc.set_threshold(100_000)
    command = "train"
    try:
        if arguments and arguments[0] in COMMANDS:
            command, *arguments = arguments
        elif arguments and arguments[0].isalpha():
            raise InputError(f"{arguments[0]} is neither a command nor key=value. {suggest(arguments[0], COMMANDS)}")
        if "--" in arguments:
            arguments = import_module("runner.config.script").script_overrides(arguments)
        with Spawner.kept():  # So that batch.size=loader and the run after it import torch once.
            return import_module(f"runner.commands.{command}").main(arguments)
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        if not is_full_disk(error):
            raise
        print(f"Error: {unwritable(error.filename or 'A file', error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def script() -> int:
    """The `lockstep` command. As with `python -m`, modules in the working folder are found first."""
    # Training processes import `runner` again, and must not find a different package of that name.
    if not sys.flags.safe_path and not any(map(os.path.exists, ("runner.py", "runner/__init__.py"))):
        sys.path[0] = os.getcwd()
    return main(sys.argv[1:])


def experiment_parser(command: str, description: str | None, folder: str | None = None) -> ArgumentParser:
    """An argument parser for a command that takes overrides. `folder` describes a run folder that comes first."""
    parser = ArgumentParser(f"{program()} {command}", description=description)
    if folder:
        parser.add_argument("folder", help=folder)
    parser.add_argument("overrides", nargs="*", default=[], help="key=value, as for training")
    parser.add_argument("--config-dir", "-cd", action="append", default=[], help="another folder of config groups")
    parser.add_argument("--config-name", "-cn", help="another primary config")
    return parser
