"""A web server on loopback."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(folder, query="", handler=SimpleHTTPRequestHandler):
    """The address of the folder's files. Like a signed link, each is served only with exactly this query."""

    class Handler(handler):
        def send_head(self):
            return super().send_head() if self.path.partition("?")[2] == query else self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
