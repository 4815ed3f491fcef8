"""A stored run keeps reading its files by the rules of the release that trained it, named in `data.read_as_release`."""

from contextlib import suppress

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
