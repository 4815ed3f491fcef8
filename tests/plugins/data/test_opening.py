"""Files at URLs, compressed files, and the limits on size and nesting."""

import bz2
import gzip
import json
import os
import subprocess
import sys
import time
import traceback
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.errors import InputError
from runner.plugins.data import urls
from runner.plugins.data.conversations.dataset import conversations
from runner.plugins.data.opening import read
from runner.plugins.data.shards.dataset import shards
from runner.plugins.data.table.preparing import TableReader
from runner.plugins.data.text import text
from tests.support.stand_ins.web import serving

ROWS = "".join(json.dumps({"prompt": f"{n % 3}?", "completion": "ab"[n % 2]}) + "\n" for n in range(6)).encode()
PLAIN = ROWS.replace(b"prompt", b"x")
READERS = {
    "table": lambda path: TableReader("completion").for_training(path, {}, {}, 0),
    "shards": lambda path: shards(path, "completion"),
    "chats": lambda path: conversations(path, None, None, 0, 0, 0, None, None),
    "text": lambda path: text(path, 8, 0, 0, None),
}


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def server(sent, faults=(), ranges=True, headers=()):
    """Logs the bytes of each reply in `sent`. Each of `faults` is a status, or "cut", for one request."""
    faults = list(faults)

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if (fault := faults.pop(0) if faults else None) not in (None, "cut"):
                return self.send_error(fault)
            start = int(self.headers.get("Range", "0").strip("bytes=-")) * ranges
            body = Path(self.directory, self.path.rpartition("/")[2]).read_bytes()[start:]
            self.send_response(206 if start else 200)
            for header in (("Content-Length", len(body)), ("ETag", '"1"'), *headers):
                self.send_header(*header)
            self.end_headers()
            sent.append(len(body) // 2 if fault else len(body))
            self.wfile.write(body[: sent[-1]])
            if fault:  # At the break, the client drops whatever it has buffered and not yet read.
                time.sleep(1)

    return Handler


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lambda rows: pa.compress(rows, "zstd", asbytes=True)]
)
def test_compression_is_known_by_the_content(tmp_path, compress):
    (tmp_path / "rows").write_bytes(compress(ROWS))
    assert read(str(tmp_path / "rows")) == ROWS
    (tmp_path / "rows").write_bytes(compress(ROWS)[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        read(str(tmp_path / "rows"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_parquet_shard_is_fetched_about_once_despite_faults(tmp_path, ranges):
    columns = dict(zip("abcdefghijklmnopqrst", np.random.RandomState(0).rand(20, 30_000), strict=True))
    pq.write_table(pa.table(columns), file := tmp_path / "0.parquet")
    sent = []
    with serving(tmp_path, handler=server(sent, [503, "cut"], ranges)) as address:
        rows = shards(f"{address}/0.parquet", "t")["train"]
        found = rows.fetch_rows(np.arange(30_000))[1]
    np.testing.assert_allclose(found, (columns["t"] - 0.5) / np.sqrt(1 / 12), atol=0.03)  # Scaled by a sample.
    assert sum(sent) <= (1.25 if ranges else 1.5) * file.stat().st_size


def test_a_proxy_is_used_and_content_encoding_is_undone(tmp_path, monkeypatch):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(ROWS))
    sent = []
    with (
        serving(tmp_path, "unknown") as refusing,
        serving(tmp_path, handler=server(sent, headers=[("Content-Encoding", "gzip")])) as proxy,
    ):
        monkeypatch.setenv("http_proxy", proxy)
        assert read(f"{refusing}/rows.gz") == ROWS and len(sent) == 1


@pytest.mark.parametrize("kind", READERS)
def test_every_reader_takes_a_url_and_shows_no_credential(tmp_path, kind):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(PLAIN if kind == "text" else ROWS))
    (tmp_path / "bad.jsonl").write_bytes(b'{"x": \0')
    with serving(tmp_path, "sig=SECRET") as address:
        address = address.replace("//", "//user:SECRET@")
        notes = READERS[kind](f"{address}/rows.jsonl.gz?sig=SECRET").notes
        assert notes == READERS[kind](str(tmp_path / "rows.jsonl.gz")).notes
        for ending in ("bad.jsonl?sig=SECRET", "absent.jsonl?sig=SECRET", "rows.jsonl.gz?sig=SECRET2", "?SECRET"):
            with pytest.raises(InputError) as caught:
                READERS[kind](f"{address}/{ending}")
            assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_keeps_failing_is_given_up(tmp_path):
    (tmp_path / "rows").write_bytes(ROWS)
    with serving(tmp_path, handler=server([], [503] * 3)) as address, pytest.raises(InputError, match="503"):
        read(f"{address}/rows")


UNDER_A_CAP = """
import resource, sys, psutil
from tests.plugins.data.test_opening import READERS, InputError

cap = psutil.Process().memory_info().vms + 2**31
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for case in sys.argv[1:]:
    kind, name = case.split()
    try:
        READERS[kind](name)
    except InputError as error:
        print(case, repr(error))
"""


def test_input_past_a_limit_is_refused_under_a_cap_on_memory(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b" " * (2**23 - 1) + b"\n") * 1024)
    with (tmp_path / "line.jsonl").open("wb") as file:
        file.truncate(200_000_000)
    deep = '{"completion": "a", "prompt": ' + "[" * 5000 + "]" * 5000 + "}"
    (tmp_path / "deep.jsonl").write_text(deep)
    (tmp_path / "deep.json").write_text(f"[{deep}]")
    limits = {"bomb.jsonl.gz": "100 times", "line.jsonl": "16 MiB", "deep.jsonl": "100 levels"}
    cases = {f"{kind} {name}": limit for kind in ("table", "shards", "chats") for name, limit in limits.items()}
    cases |= {"text bomb.jsonl.gz": "100 times", "table deep.json": "100 levels"}
    command = [sys.executable, "-c", UNDER_A_CAP, *cases]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for (case, limit), line in zip(cases.items(), done.stdout.splitlines(), strict=True):
        assert line.startswith(case) and limit in line


def test_brackets_in_a_text_are_no_nesting(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": '\\"[' * 200, "completion": "a"}))
    assert len(READERS["chats"](str(tmp_path / "a.jsonl"))["train"]) == 1
