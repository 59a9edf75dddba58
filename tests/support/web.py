from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener


def answers(url, method="GET"):
    """The body of a successful response from a local server, or None."""
    with suppress(OSError), build_opener(ProxyHandler({})).open(Request(url, method=method), timeout=20) as response:
        return response.read().decode()
