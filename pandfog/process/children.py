"""Child processes that run `module:function ARGUMENT...`, log to a file, and end when their parent does."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from threading import Thread
from time import sleep

from pandfog.errors import FogError
from pandfog.process.privacy import silence_pydicom

LOOPBACK = "127.0.0.1"


class Child:
    def __init__(
        self, folder: Path, name: str, environment: Mapping[str, str], target: str, *arguments: str
    ) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        self._command = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "pandfog.process.children",
            target,
            *arguments,
        ]
        self.environment = dict(environment)
        self.start()

    def start(self) -> None:
        """In a session of its own, so that Ctrl-C reaches only the parent, which then ends its children."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self.environment,
                start_new_session=True,
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()

    def stop(self, grace_s: float = 5) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_s)
        self.kill()

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise FogError(
                f"The process {self.name} stopped ({last or self.process.returncode})",
                "Mend that, and run again.",
            )


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def _end_with_parent() -> None:
    while os.read(0, 1):  # the parent holds the other end of this pipe, and never writes
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # so that it can say goodbye to its peers
    sleep(2)
    os._exit(0)


if __name__ == "__main__":
    Thread(target=_end_with_parent, daemon=True).start()
    silence_pydicom()
    resolve_name(sys.argv[1])(*sys.argv[2:])
