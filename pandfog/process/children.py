"""Child processes that run `module:function ARGUMENT...`, log to a file and end with the parent."""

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
    """A child process, started at once, whose output goes to `NAME.log` in a folder."""

    def __init__(
        self, folder: Path, name: str, environment: Mapping[str, str], target: str, *arguments: str
    ) -> None:
        self.name, self.log = name, folder / f"{name}.log"
        self._command = [sys.executable, "-P", "-u", "-m", __name__, target, *arguments]
        self.environment = dict(environment)
        self.start()

    def start(self) -> None:
        """Start the process in a session of its own, so that Ctrl-C reaches only the parent."""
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

    def stop(self) -> None:
        """Ask the process to end, and kill it if it has not after five seconds."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)
        self.kill()

    def require_alive(self) -> None:
        """Raise `FogError`, with the last line of the log, if the process has ended."""
        if self.process.poll() is not None:
            last = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise FogError(
                f"The process {self.name} stopped ({last or self.process.returncode})",
                "Fix that, and run again.",
            )


def free_port() -> int:
    """Find a loopback port that is not in use at this moment."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def _end_with_parent() -> None:
    while os.read(0, 1):  # the parent holds the other end of this pipe, and never writes
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # so that it can tell its peers that it is leaving
    sleep(2)
    os._exit(0)


if __name__ == "__main__":
    Thread(target=_end_with_parent, daemon=True).start()
    silence_pydicom()
    resolve_name(sys.argv[1])(*sys.argv[2:])
