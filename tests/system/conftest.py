import functools
import http.server
import threading

import pytest

from tests.support.served import ROOT, free_port


@pytest.fixture
def env(start):
    secret = "s" * 32
    return {
        "OPEN_URL": start(max_frame=10**6, keepalive=3).url,
        "GUARDED_URL": start(storage="memory", token_secret=secret, token="admin").url,
        "DEAD_URL": f"ws://127.0.0.1:{free_port()}",
        "SECRET": secret,
    }


@pytest.fixture
def site(stack):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=ROOT)
    server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}/client/js/"
