"""Where a command may write."""

import re

from runner.errors import InputError


def local_path(path: str, key: str | None = None) -> str:
    """`path`, unless it is an address. The system would take s3://bucket for a folder named s3:."""
    if re.match(r"[A-Za-z][\w+.:-]*://", path):
        raise InputError(
            f"{f'{key}=' if key else ''}{path} is an address, and Lockstep writes only to a file system.\n"
            "Give a path on a local or mounted one, and copy the result from there."
        )
    return path
