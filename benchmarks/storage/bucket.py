"""An S3 server on loopback, moto's, whose requests can be watched and refused."""

import io
import json
import logging
import re
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server

NAME = "runs"
REFUSAL = b"<Error><Code>ServiceUnavailable</Code><Message>The store is down</Message></Error>"


class Bucket:
    def __init__(self) -> None:
        self.refuses: Callable[[str, str], object] = lambda method, key: False
        """Asked before each request is served."""
        self.requests: list[tuple[str, str]] = []
        self.checks = True
        self.faults: list[str] = []
        """Each time that a change left a checkpoint or a summary without what it needs."""
        self.environment: dict[str, str] = {}
        """All that a client needs. With it, none looks for credentials or for a cloud's metadata address."""
        self._app, self._lock = create_backend_app("s3"), threading.RLock()
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(NAME, "us-east-1")

    def __call__(self, request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        method, key = request["REQUEST_METHOD"], request["PATH_INFO"].removeprefix(f"/{NAME}").lstrip("/")
        self.requests.append((method, key))
        with self._lock:
            if self.refuses(method, key):
                request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
                respond("503 Service Unavailable", [("Content-Length", str(len(REFUSAL)))])
                return [REFUSAL]
            answer = list(self._app(request, respond))
            if self.checks and method not in ("GET", "HEAD") and not key.endswith(".writer"):
                self.faults += [f"{fault} after {method} {key}" for fault in self._lacking(key.partition("/")[0])]
        return answer

    def objects(self, folder: str) -> dict[str, bytes]:
        with self._lock:
            keys = self._backend.get_bucket(NAME).keys
            return {key[len(folder) + 1 :]: keys[key].value for key in list(keys) if key.startswith(f"{folder}/")}

    def delete(self, folder: str) -> None:
        with self._lock:
            for name in self.objects(folder):
                self._backend.delete_object(NAME, f"{folder}/{name}")

    def _lacking(self, folder: str) -> Iterator[str]:
        for name, content in (objects := self.objects(folder)).items():
            parent, _, last = name.rpartition("/")
            if last == "summary.json" and json.loads(content)["status"] == "finished":
                if name.replace(last, "weights.pt") not in objects:
                    yield f"{name} says finished, with no weights"
            elif last.endswith(".ckpt"):
                if not zipfile.is_zipfile(io.BytesIO(content)):
                    yield f"{name} is cut off"
                for shards in re.findall(r"shards-\d{9}-[0-9a-f]{8}", text := content.decode("latin-1")):
                    needed = {f"{parent}/{shards}/{file}" for file in re.findall(r"__\d+_\d+\.distcp", text)}
                    yield from (f"{name} lacks {file}" for file in needed - objects.keys())


@contextmanager
def serving() -> Iterator[Bucket]:
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, bucket := Bucket(), threaded=True)
    bucket.environment = {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://127.0.0.1:{server.port}"),
        "AWS_ACCESS_KEY_ID": "made-up-id",
        "AWS_SECRET_ACCESS_KEY": "made-up-key",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
        "AWS_MAX_ATTEMPTS": "1",  # So that each failure reaches Lockstep.
    }
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield bucket
    finally:
        server.shutdown()
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].reset()
