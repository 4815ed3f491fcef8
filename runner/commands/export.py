"""Write a run's model for use outside Lockstep: a save_pretrained folder, a peft adapter, or safetensors."""

import shutil
import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from runner.errors import InputError
from runner.files import PARTIAL, conflicting_paths, discard, make_folder
from runner.records.outputs import output_path
from runner.records.remote.fetching import stored_run
from runner.records.terminal.console import Console
from runner.records.weights import WEIGHTS_CHOICES, weights_file
from runner.text import program


def main(arguments: Sequence[str]) -> int:
    options, console = _parse(arguments), Console()
    stored = stored_run(options.folder, options.folder)
    weights = weights_file(stored, options.weights, WEIGHTS_CHOICES, option="--weights ")
    with _staged(options.out) as folder, warnings.catch_warnings():
        # Imported late, so that a wrong argument is refused without waiting for torch.
        from runner.trained.export import export

        warnings.showwarning = lambda message, *_, **__: console.warn(f"Warning: {message}")
        kind = export(stored, weights, folder, options.merge, console.warn)
    console.say(f"The {options.weights} weights of {stored.shown} are in {options.out}, as {kind}.")
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser(f"{program()} export", description=__doc__)
    parser.add_argument("folder", help="the run's folder")
    parser.add_argument("out", type=output_path, help="a new or empty folder")
    parser.add_argument("--weights", choices=WEIGHTS_CHOICES, default="final", help="last: the newest checkpoint")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into its base model")
    return parser.parse_args(arguments)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A temporary folder whose files move into `out` if the block succeeds. Otherwise nothing is left behind."""
    made: list[Path] = []
    try:
        if out.exists() and (not out.is_dir() or conflicting_paths(out, ["*"])):
            raise InputError(f"{out} already exists, and is not an empty folder. Name another, or remove it.")
        made = make_folder(out)
        with tempfile.TemporaryDirectory(PARTIAL, ".", out.absolute()) as staging:
            yield Path(staging)
            _apply_default_permissions(Path(staging))
            for path in list(Path(staging).iterdir()):
                path.rename(out / path.name)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{out} cannot be written: {cause}. Free disk space, or name another folder.") from error
    finally:
        discard(made)  # Folders that hold the export stay.


def _apply_default_permissions(folder: Path) -> None:
    """Apply the umask's permissions, since safetensors makes its files readable by their owner only."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (usual := Path(scratch, "file")).touch()
        for path in folder.glob("*.safetensors"):
            shutil.copymode(usual, path)
