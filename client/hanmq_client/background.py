"""The blocking clients: each is an async client on an event loop in a thread of its own."""

import asyncio
import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from hanmq.protocol.errors import HanMQError
from hanmq_client.client import AsyncClient

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

Core = TypeVar("Core", bound=AsyncClient)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_clients: "weakref.WeakSet[BlockingClient[Any]]" = weakref.WeakSet()
_running: "set[Background]" = set()
_inherited: "list[Background]" = []


class Background:
    """Runs until its client has closed and every call into it has returned."""

    def __init__(self, core: AsyncClient) -> None:
        self.core = core
        self._loop = new_event_loop()
        self._lock = threading.RLock()  # a finalizer may call `submit` from anywhere
        self._calls = 0
        self._ended = False
        self.thread = threading.Thread(target=self._run, name="hanmq-client", daemon=True)
        started = threading.Event()
        self._loop.call_soon(core._start)
        self._loop.call_soon(started.set)
        _running.add(self)
        self.thread.start()
        started.wait()
        # A process that `multiprocessing` started ends without running `atexit`.
        if util := sys.modules.get("multiprocessing.util"):
            _close_at_process_end(util, os.getpid())

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if self._ended:
                work.close()
                raise HanMQError("The client is closed.")
            self._calls += 1
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(self._returned)
        return future

    def _returned(self, _: object) -> None:
        with self._lock:
            self._calls -= 1
            if self.core.closed and not self._calls:
                self._ended = True
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=1))
        self._loop.close()
        _running.discard(self)

    def close_soon(self) -> None:
        if self in _running and not self.core.closed:
            self.submit(self.core.close_and_log())


class BlockingClient(Generic[Core]):
    def __init__(self, make_core: Callable[[], Core]) -> None:
        self._make_core = make_core
        self._reset()
        self._started()
        _clients.add(self)

    def __enter__(self) -> Self:
        self._call(self._core.__aenter__())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def connect(self, timeout: float | None = None) -> None:
        """Wait for a connection. Other calls do so by themselves."""
        self._call(self._core.connect(timeout))

    def close(self) -> None:
        """Finish what is under way, and disconnect. Raises if something sent was not confirmed."""
        if (background := self._background) and not self._core.closed:
            try:
                self._call(self._core.close())
            finally:
                if self._core.closed:
                    background.thread.join()

    def _reset(self) -> None:
        """Begin with no connection and no thread: at first, and in the child after a fork."""
        self._core = self._make_core()
        self._background: Background | None = None
        self._starting = threading.Lock()

    def _started(self) -> Background:
        with self._starting:
            if self._background is None:
                self._background = Background(self._core)
                weakref.finalize(self, self._background.close_soon).atexit = False
            return self._background

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        return (self._background or self._started()).submit(work).result()

    def _before_exit(self) -> None:
        """Stop using the connection from other threads."""


def blocking(
    method: Callable[Concatenate[Core, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate[BlockingClient[Core], Arguments], Result]:
    """The blocking form of an async client's method."""

    @functools.wraps(method)
    def call(self: BlockingClient[Core], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._call(method(self._core, *args, **kwargs))

    return call


@atexit.register
def _close_all() -> None:
    for client in list(_clients):
        client._before_exit()
    running = list(_running)
    for background in running:
        background.close_soon()
    for background in running:
        background.thread.join(background.core.timeout + 5)


@functools.cache
def _close_at_process_end(util: Any, pid: int) -> None:
    """Once in each process, which is what `pid` is for."""
    util.Finalize(None, _close_all, exitpriority=0)


def _after_fork() -> None:
    # The parent's connections must die with the parent, and its loops must never be touched here.
    nothing = os.open(os.devnull, os.O_RDWR)
    for background in _running:
        if (link := background.core._link) and (sock := link.transport.get_extra_info("socket")) and sock.fileno() >= 0:
            os.dup2(nothing, sock.fileno(), inheritable=False)
    os.close(nothing)
    _inherited.extend(_running)
    _running.clear()
    for client in _clients:
        if not client._core.closed:
            client._reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
