"""`normlab serve`: the API, the dashboard and local workers, started and stopped together."""

import gc
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from normlab.errors import CannotStart
from normlab.loopback import is_loopback
from normlab.service.context import Service, starting
from normlab.service.datasets import install_builtin
from normlab.service.logging_setup import configure_logging
from normlab.service.store import compaction, schema
from normlab.settings import DeviceChoice, Settings
from normlab.web.app import create_app
from normlab.web.local_workers import local_workers
from normlab.web.watcher import Watcher


def migrate(settings: Settings) -> None:
    """Create the database or bring it up to date, and install the built-in dataset."""
    with starting():
        service = Service.open(settings)
        if reserve := service.database.reserve:  # Even opening the database takes a little space.
            reserve.spend_on(lambda: schema.upgrade(service.database))
        else:
            schema.upgrade(service.database)
        compaction.enable(service.database)
        service.storage.create()
        install_builtin(service.database, service.storage)
    service.database.close()


def serve(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    on_ready: Callable[[str], None] | None = None,
    device: DeviceChoice = "auto",
) -> None:
    """Serve until SIGINT or SIGTERM. `on_ready` gets the service's address, on a thread of its own."""
    configure_logging(settings.log_level)
    if settings.token is None and not is_loopback(host):
        raise CannotStart(
            f"Others can reach {host}: set NORMLAB_TOKEN to a long random secret to listen there."
        )

    _allow_many_connections()
    with _listen(host, port) as listener:
        migrate(settings)
        service = Service.open(settings)
        with starting():
            server = _Server(create_app(service), _address(listener), on_ready)
            if reserve := service.database.reserve:
                schema.require_current(service.database)  # Opens it, before the reserve takes the last space.
                reserve.create()
        with local_workers(service, _address(listener), workers, device, server.stop):
            server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, address: str, on_ready: Callable[[str], None] | None) -> None:
        # With `proxy_headers`, any local user could name another's connection as their own.
        super().__init__(
            uvicorn.Config(
                app, log_config=None, access_log=False, proxy_headers=False, timeout_graceful_shutdown=3
            )
        )
        self._watcher: Watcher = app.state.watcher
        self._address = address
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # A large page sets off a full collection, which need not walk the libraries' objects.
        if self._on_ready is not None:
            threading.Thread(target=self._on_ready, args=[self._address], daemon=True).start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._watcher.close()  # Event streams never end by themselves.
        await super().shutdown(sockets)

    def stop(self, *_: object) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again: the workers have yet to be stopped."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, self.stop)
        yield


def _allow_many_connections() -> None:
    """Each is an open file, and the usual soft limit of 1,024 is a thousand dashboards."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise CannotStart(
            f"Cannot listen on {host}, port {port}: {reason}. Try another --port or --host."
        ) from None
    # asyncio sets this only on sockets that it made itself. Without it, a kept-alive request takes 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
