"""Reading the configs/ folder of a lightning-hydra-template project, which was written for its own train.py."""

import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from omegaconf.resolvers import oc

from runner.comm import handshake
from runner.contracts import Config
from runner.errors import InputError

ROOT_VARIABLE, ROOT_MARKER = "PROJECT_ROOT", ".project-root"
# In the template these groups configure Lightning's Trainer. Here they have different settings.
CLASHING = ("logger", "debug")
STOCK_TRAINER = r".*lightning.*\.Trainer"
# hydra.run.dir and parity decide these.
IGNORED = ("_target_", "default_root_dir", "deterministic")


def has_stock_trainer(folder: Path) -> bool:
    return any(_has(file, rf"^_target_:{STOCK_TRAINER}\b") for file in folder.glob("trainer/*.yaml"))


def ignored_files(folder: Path, built_in: Path) -> list[Path]:
    """The template's files that have the name of a built-in choice but cannot replace it."""
    if not has_stock_trainer(folder):
        return []
    ours = (file.relative_to(built_in) for group in CLASHING for file in built_in.glob(f"{group}/*.yaml"))
    return [folder / name for name in ours if (folder / name).is_file() and not _has(folder / name, "^_target_:")]


def without_stock_trainer(config: Config) -> Config:
    """If `trainer` targets Lightning's Trainer, drop those of its keys that have no effect here."""
    trainer = config.get("trainer")
    if not isinstance(trainer, dict) or not re.fullmatch(STOCK_TRAINER, str(trainer.get("_target_"))):
        return config
    # deterministic=true contradicts parity=fast, so keep the key for the schema to refuse.
    unmet = "deterministic" if trainer.get("deterministic") and config.get("parity") == "fast" else None
    return {**config, "trainer": {key: value for key, value in trainer.items() if key not in IGNORED or key == unmet}}


def environment_variable(name: str, *default: Any) -> str | None:
    """The ${oc.env:…} resolver. The template's train.py sets PROJECT_ROOT to the folder that holds its marker."""
    refuse_secret([name])
    if name == ROOT_VARIABLE and name not in os.environ and not default:
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (folder / ROOT_MARKER).exists():
                return str(folder)
    return oc.env(name, *default)


def refuse_secret(variables: Container[str]) -> None:
    if handshake.VARIABLE in variables:
        raise InputError(
            f"A config may neither read nor set {handshake.VARIABLE}, since configs are stored and logged.\n"
            "Set it in each task's environment only."
        )


def _has(file: Path, pattern: str) -> bool:
    try:
        return bool(re.search(pattern, file.read_text(encoding="utf-8", errors="replace"), re.MULTILINE))
    except OSError:  # It is reported if a config asks for it.
        return False
