"""What all of a process's runs share in wandb: the user's settings and login, and the service that writes the runs."""

import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from runner.errors import first_line
from runner.internals.wandb import has_login, service_errors

PROBE_SECONDS = 5

# A sweep's jobs log from threads of one process, and wandb's import and init change state that they all share.
LOCK = threading.RLock()


def current() -> Any:
    """wandb's session, whose `settings` come from the settings files, the environment and any `wandb.setup` call."""
    with LOCK:
        import wandb

        return wandb.setup()


def obstacle(server: str) -> str | None:
    """Why a run cannot be logged online. Left to itself, wandb would prompt for a key, or retry for long."""
    import wandb

    try:
        if not has_login(server):
            return "no login was found"
    except wandb.Error as error:
        return first_line(error)
    return None if answers(server) else f"{urlsplit(server).hostname} did not answer"


@contextmanager
def without(names: Sequence[str]) -> Iterator[None]:
    """Hide some of the session's settings, which no argument of `wandb.init` can unset. The block has the lock."""
    with LOCK:
        settings = current().settings
        hidden = {name: value for name in names if (value := getattr(settings, name)) is not None}
        for name in hidden:
            setattr(settings, name, None)
        try:
            yield
        finally:
            for name, value in hidden.items():
                setattr(settings, name, value)


def drop(session: Any) -> None:
    """Tear down a dead service so that the next run starts a new one, unless another job has already done so."""
    import wandb

    with LOCK, suppress(SystemExit, *service_errors()):  # wandb exits with the dead service's status.
        if current() is session:
            wandb.teardown()


def answers(server: str) -> bool:
    """Whether the server responds. It is asked first, without the key, since wandb retries a dead server for long."""
    query = Request(f"{server}/graphql", b'{"query": "{__typename}"}', {"Content-Type": "application/json"})
    try:
        urlopen(query, timeout=PROBE_SECONDS).close()
    except HTTPError as error:
        error.close()
        return error.code < 500
    except (OSError, HTTPException) as error:
        # wandb may trust a certificate that Python does not.
        return isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
    return True
