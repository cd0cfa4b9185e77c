"""Flower's Runtime API, through which this process takes work from its own SuperLink or SuperNode."""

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

logging.getLogger("flwr").setLevel(
    logging.CRITICAL
)  # the coordinator and the sites say what matters themselves


class Runtime:
    def __init__(self, port: int, folder: Path, certificate: bytes | None = None) -> None:
        """Only who can read the secret in `folder` gets a task."""
        self.address, self._certificate, secret = (
            f"{LOOPBACK}:{port}",
            certificate,
            secrets.token_bytes(32),
        )
        write_secret(secret_file := folder / "runtime.secret", secret)
        self.arguments = f"--port={port}", f"--superexec-auth-secret-file={secret_file}"
        """For the Flower process that serves it."""
        methods = {"/flwr.proto.Runtime/AcquireTask"}
        self._tasks = self._client(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=methods)
        )

    def next_token(self, task_type: str) -> str:
        """Empty where there is no task, or the process is not up."""
        with suppress(httpx.HTTPError):
            return self._tasks.AcquireTask(
                AcquireTaskRequest(supported_task_types=[task_type])
            ).token
        return ""

    @contextmanager
    def task(self, token: str) -> Iterator[RuntimeHttpClient]:
        """Holds the task, by heartbeats, until the block ends."""
        with self._client(RuntimeTokenHttpInterceptor(token)) as client:

            def beat() -> bool:
                with suppress(httpx.HTTPError):
                    client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
                return True

            (heartbeat := HeartbeatSender(beat)).start()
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
