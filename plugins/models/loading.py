"""Loading a part of a transformers model from the Hub or a folder."""

from pathlib import Path
from typing import Any

from runner import progress
from runner.errors import InputError

from ..data.download import reporting_cache_growth


def is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def source(name: str) -> str:
    return str(Path(name).expanduser().absolute()) if is_folder(name) else name


def load(kind: str, name: str, revision: str | None, **settings: Any) -> Any:
    try:
        import transformers
        from huggingface_hub.constants import HF_HUB_CACHE
    except ModuleNotFoundError as error:
        raise InputError(
            f"model=huggingface needs {error.name}. In Lockstep's folder, run: pip install '.[huggingface]'"
        ) from error
    transformers.logging.disable_progress_bar()  # Each replica would draw its own.
    folder = Path(name).expanduser()
    if not folder.is_dir() and (folder.exists() or name.startswith(("/", ".", "~"))):
        raise InputError(
            f"model.name={name} is not a folder. Name one that save_pretrained wrote, or a model on the Hub."
        )
    if folder.is_dir() and revision:
        raise InputError(f"model.name={name} is a folder, which has no model.revision={revision}. Set that to null.")
    settings |= {"revision": revision, "trust_remote_code": False}
    verbosity = transformers.logging.get_verbosity()
    try:
        if progress.process is None:  # It would call a new head untrained, just before the trained one is loaded.
            transformers.logging.set_verbosity_error()
        with reporting_cache_growth(name, Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")):
            return getattr(transformers, kind).from_pretrained(source(name), **settings)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = "Check the name and the connection, or name a folder that save_pretrained wrote."
        if "Unrecognized configuration class" in cause:
            remedy = "Choose a model for this task, such as distilbert/distilgpt2."
        elif isinstance(error, ImportError):
            remedy = "Install what it needs, or choose another model."
        at = f" at model.revision={revision}" if revision else ""
        raise InputError(f"model.name={name} cannot be loaded{at}: {cause}\n{remedy}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
