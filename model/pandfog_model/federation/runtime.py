"""A client of Flower's Runtime API, which hands out tasks from a SuperLink or SuperNode."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from pandfog.process.children import LOOPBACK
from pandfog_model.federation.keys import write_secret

POLL_S = 0.2

# The coordinator and the sites report what matters themselves.
logging.getLogger("flwr").setLevel(logging.CRITICAL)


class Runtime:
    """Takes tasks from this process's own SuperLink or SuperNode, on loopback."""

    def __init__(self, port: int, folder: Path, certificate: bytes | None = None) -> None:
        """Write a new secret into `folder`. Only a process that can read it gets tasks."""
        self.address, self._certificate = f"{LOOPBACK}:{port}", certificate
        secret, secret_file = secrets.token_bytes(32), folder / "runtime.secret"
        write_secret(secret_file, secret)
        self.arguments = f"--port={port}", f"--superexec-auth-secret-file={secret_file}"
        """The command-line arguments for the Flower process that serves the API."""
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        self._tasks = self._client(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
        )

    def next_token(self, task_type: str) -> str:
        """Return the next task's token, or "" if there is no task or the server is not up."""
        with suppress(httpx.HTTPError):
            return self._tasks.AcquireTask(
                AcquireTaskRequest(supported_task_types=[task_type])
            ).token
        return ""

    @contextmanager
    def task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Yield a client for a task, and send heartbeats to keep it until the block ends."""
        with self._client(RuntimeTokenHttpInterceptor(token)) as client:

            def beat() -> bool:
                with suppress(httpx.HTTPError):
                    client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
                return True

            heartbeat = HeartbeatSender(beat)
            heartbeat.start()
            try:
                yield client
            finally:
                heartbeat.stop()

    def _client(
        self, interceptor: RuntimeTokenHttpInterceptor | SuperExecAuthHttpInterceptor
    ) -> RuntimeHttpClient:
        return RuntimeHttpClient.from_server_address(
            self.address, not self._certificate, self._certificate, [interceptor]
        )
