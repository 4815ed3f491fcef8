"""A stored run keeps reading its files by the rules of the release that trained it, named in `data.read_as_release`."""

from contextlib import suppress
from pathlib import Path

from .charsets import find_charset

FIRST_RELEASE = "0.1"
LEGACY_RELEASES = (FIRST_RELEASE, "0.2")


def legacy_charset(content: bytes) -> str:
    """The charset that data=text assumed before release 0.3."""
    from charset_normalizer import detect

    if (found := find_charset(content, "utf-8")) != "utf-8":
        return found
    for charset in ("utf-8", "cp1252"):
        with suppress(UnicodeError):
            content.decode(charset)
            return charset
    return detect(content)["encoding"] or "utf-8"


def legacy_text_files(root: Path) -> list[Path]:
    """The files that data=text read before release 0.3, which left out linked folders."""
    found = sorted((file.relative_to(root).parts, file) for file in root.rglob("*") if file.is_file())
    return [file for parts, file in found if not any(part.startswith(".") for part in parts)]
