"""wandb's private names: what its images, tables and charts hold."""

import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from runner.internals.python import after_import


@cache
def value_classes() -> dict[str, type]:
    """By name, the classes of all that a logged value is made of."""
    import wandb  # noqa: F401
    from wandb.plot.custom_chart import CustomChart, CustomChartSpec
    from wandb.sdk.data_types._dtypes import Type
    from wandb.sdk.data_types.base_types.wb_value import WBValue

    found: list[Any] = [WBValue, Type, CustomChart, CustomChartSpec]
    for kind in found:
        found += [one for one in kind.__subclasses__() if one.__module__.startswith("wandb.")]
    return {class_name(kind): kind for kind in found}


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def take_apart(value: Any) -> tuple[dict[str, Any], bytes | None]:
    """Its attributes, and the content of its file if it has one."""
    state = dict(vars(value))
    if "_image" in state:  # A copy of the file, which is read again when needed.
        state["_image"] = None
    path = state.get("_path")
    return state, Path(path).read_bytes() if path and not value.path_is_reference(path) else None


def put_together(name: str, state: dict[str, Any], content: bytes | None, folder: str) -> Any:
    """Rebuild a value from `take_apart`. Its file is created in `folder`, from where logging moves it."""
    value: Any = object.__new__(value_classes()[name])
    vars(value).update(state)
    if content is not None:
        suffix = "".join(Path(state["_path"]).suffixes[-2:])
        with tempfile.NamedTemporaryFile(suffix=suffix, dir=folder, delete=False) as file:
            file.write(content)
        value._path, value._is_tmp = file.name, True
    return value


def has_login(server: str) -> bool:
    """Whether a key is stored. `wandb.login` would rewrite the settings files, and fails while a notebook has a run."""
    from wandb.sdk.lib import wbauth

    return bool(wbauth.authenticate_session(host=server, source="Lockstep", prompt=False, update_session=False))


def service_errors() -> tuple[type[Exception], ...]:
    """The exceptions that a call raises once wandb's service process has died or was shut down."""
    from wandb.sdk.lib.asyncio_manager import AlreadyJoinedError
    from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

    return ConnectionError, HandleAbandonedError, MailboxClosedError, AlreadyJoinedError


def release_run_id(session: Any, run_id: str) -> None:
    """Tell wandb's service to release the id of a run whose `init` failed. No public call does this."""
    with suppress(AttributeError):
        session.ensure_service().inform_finish(run_id)


def redirect_globals(attributes: Mapping[str, Any]) -> None:
    """Set these attributes of the wandb module once the user's code imports it. The import is too slow to force."""

    def patch(wandb: ModuleType) -> None:
        if hasattr(wandb, "init"):  # Otherwise it is a folder of runs, or a user's file, that is named wandb.
            vars(wandb).update(attributes)
            with suppress(ImportError, AttributeError):
                remove_files_with_their_media()

    after_import("wandb", patch)


def remove_files_with_their_media() -> None:
    """Delete an image's temporary file along with the image. wandb would wait for a run or for a normal exit."""
    from wandb import Image
    from wandb.sdk.data_types.base_types.media import Media

    set_file, copy = Media._set_file, Image._initialize_from_wbimage

    def set_file_for_a_lifetime(media: Any, path: str, is_tmp: bool = False, extension: str | None = None) -> None:
        set_file(media, path, is_tmp, extension)
        if is_tmp:
            weakref.finalize(media, Path(path).unlink, missing_ok=True)

    def copy_and_keep(image: Any, original: Any) -> None:
        copy(image, original)
        weakref.finalize(image, id, original)  # They share the file.

    Media._set_file, Image._initialize_from_wbimage = set_file_for_a_lifetime, copy_and_keep  # type: ignore[method-assign,assignment]
