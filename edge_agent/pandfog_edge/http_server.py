"""An HTTP server for ASGI applications."""

import socket
import ssl
from pathlib import Path
from threading import Thread

import uvicorn
from starlette.types import ASGIApp

from pandfog.errors import FogError


class HttpServer:
    """Serves an ASGI application on its own thread, without an access log."""

    def __init__(
        self,
        app: ASGIApp,
        address: tuple[str, int],
        keys: str,
        certificate: Path | None,
        key: Path | None = None,
    ) -> None:
        """Load the certificate and bind the socket, raising `FogError` if either fails.

        `keys` names the settings that give the address, for use in the error message.
        """
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ssl_keyfile_password="",  # otherwise OpenSSL would prompt on the terminal
            ssl_version=ssl.PROTOCOL_TLS_SERVER,
            log_config=None,
            access_log=False,
            server_header=False,
            # Otherwise a caller could choose the address used for rate limits and the audit log.
            proxy_headers=False,
            lifespan="off",
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
        )
        try:
            config.load()
        except OSError as error:
            raise FogError(
                f"The certificate {certificate} or its key can't be used ({error.strerror})",
                "Give both as PEM, with no password.",
            ) from error
        try:
            self._socket = socket.create_server(address)
        except OSError as error:
            raise FogError(
                f"The gateway can't listen on port {address[1]} ({error.strerror})",
                f"Change {keys}.",
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([self._socket],), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ask the server to exit, and wait up to 3 seconds for it."""
        self._server.should_exit = True
        self._thread.join(3)
