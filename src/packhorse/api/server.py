"""The socket, and the uvicorn server behind it."""

import logging
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from packhorse.errors import SettingsError

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 5
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so that none is closed as it is being reused


def listen(host: str, port: int) -> socket.socket:
    """Reserves the port. Connections are refused until `serve`, so nobody waits on a model that is still loading."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        sock = socket.socket(family, kind, protocol)
    except (OSError, OverflowError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    try:
        _bind(sock, (address[0], port, *address[2:]))  # getaddrinfo wraps a port that is too large; bind refuses it
    except (OSError, OverflowError) as error:
        sock.close()
        raise _cannot_listen(host, port, error) from error
    return sock


def serve(app: FastAPI, sock: socket.socket) -> None:
    """Returns after SIGINT or SIGTERM, once open requests have ended or had SHUTDOWN_SECONDS to do so."""
    Server(app).run([sock])


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [sock] = sockets or []
        host, port = sock.getsockname()[:2]
        # Connections inherit both: tokens leave without delay, and a restart need not wait for closed connections.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            sock.listen()
        except OSError as error:
            raise _cannot_listen(host, port, error) from error
        await super().startup(sockets)
        logger.info("Serving at http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again after shutting down, which makes a clean stop look like a crash."""
        self.should_exit = True


def _bind(sock: socket.socket, address: tuple[object, ...]) -> None:
    # Two sockets with SO_REUSEADDR may share a port until one listens, and a second server would then learn of the
    # first only after loading its model. So the option is kept for a port that closed connections still hold.
    try:
        sock.bind(address)
    except OSError:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)


def _cannot_listen(host: str, port: int, error: Exception) -> SettingsError:
    cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
    return SettingsError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.")
