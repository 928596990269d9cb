import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def serve_directory():
    servers = []

    def serve_directory(directory):
        servers.append(
            ThreadingHTTPServer(
                ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=directory)
            )
        )
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield serve_directory
    for server in servers:
        server.shutdown()
        server.server_close()
