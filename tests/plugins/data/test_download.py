import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runner.errors import InputError
from runner.plugins.data import urls
from runner.plugins.data.download import download
from tests.support.runs import ddp
from tests.support.user_code.plugin_parts import pointing

CONTENT = bytes(range(256)) * 4096
MD5 = hashlib.md5(CONTENT).hexdigest()


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = {"good": CONTENT, "wrong": CONTENT[::-1], "cut": CONTENT[:100]}.get(self.path.split("/")[1])
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_three_replicas_download_once_and_show_it(train, server, tmp_path):
    path = tmp_path / "cache" / "rows.gz"
    data = pointing("data", "downloaded", path=path, mirror=f"'{server.url}/good/'", md5=f"'{MD5}'")
    run = train(*data, *ddp(3), "debug=smoke", "+hydra.job.env_set.no_proxy=127.0.0.1")
    assert server.asked == ["/good/rows.gz"]
    assert path.read_bytes() == CONTENT
    assert "Downloading rows.gz" in run.output


@pytest.mark.parametrize(("fault", "message"), [("wrong", MD5), ("cut", "cut/rows.gz"), ("gone", "no such file")])
def test_a_bad_mirror_leaves_nothing_and_the_next_is_tried(server, tmp_path, fault, message):
    path, bad = tmp_path / "rows.gz", f"{server.url}/{fault}/"
    with pytest.raises(InputError, match=rf"(?s){message}.*data\.root"):
        download(path, [bad], MD5)
    assert [file for file in tmp_path.iterdir() if file.suffix != ".lock"] == []
    download(path, [bad, f"{server.url}/good/"], MD5)
    assert path.read_bytes() == CONTENT


def test_a_cache_that_cannot_be_made_is_named(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="LOCKSTEP_CACHE"):
        download(tmp_path / "file" / "rows.gz", [f"{server.url}/good/"], MD5)
