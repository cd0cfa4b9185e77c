"""Notifications between a gateway and the commands on its machine, so that neither polls.

They are datagrams on the loopback interface and carry no job data: the receiver reads the journal
to see what changed. A lost datagram only delays that until the receiver's timeout.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

from pandfog.process.children import LOOPBACK

PORT_FILE = "wakeup.port"
NEW_JOBS, FOLLOW = b"new jobs", b"follow"
FOLLOW_S = 5.0
"""How long a command receives notifications after it has asked to follow progress."""


class GatewayWakeups:
    """The gateway's socket, which learns of new jobs and notifies commands of progress."""

    def __init__(self, folder: Path, on_new_jobs: Callable[[], None]) -> None:
        self.socket, self._on_new_jobs = _bound_socket(), on_new_jobs
        self._followers: dict[tuple[str, int], float] = {}
        """When each subscription ends. Only `listen` writes this, always as a new dictionary."""
        (folder / PORT_FILE).write_text(str(self.socket.getsockname()[1]))

    def listen(self) -> bool:
        """Wait for one datagram, and act on it."""
        with suppress(OSError):
            self.socket.settimeout(1)
            message, sender = self.socket.recvfrom(16)
            if message == FOLLOW:
                current = {who: end for who, end in self._followers.items() if end > monotonic()}
                self._followers = current | {sender: monotonic() + FOLLOW_S}
            else:
                self._on_new_jobs()
        return True

    def wake_followers(self) -> None:
        """Notify every command that is following the gateway's progress."""
        for follower, end in self._followers.items():
            if end > monotonic():
                with suppress(OSError):
                    self.socket.sendto(b"", follower)


class CommandWakeups:
    """A command's socket. Its messages have no effect while no gateway is running."""

    def __init__(self, folder: Path) -> None:
        self.socket, self._folder = _bound_socket(), folder

    def send(self, message: bytes) -> None:
        """Send a datagram to the gateway, ignoring any failure."""
        with suppress(OSError, ValueError):
            self.socket.sendto(message, (LOOPBACK, int((self._folder / PORT_FILE).read_text())))

    def wait_for_progress(self, timeout_s: float) -> None:
        """Block until the gateway reports progress, or until the timeout."""
        self.send(FOLLOW)
        with suppress(OSError):
            self.socket.settimeout(timeout_s)
            while True:  # after the first datagram, discard any others that are queued
                self.socket.recv(16)
                self.socket.settimeout(0)


def wake_gateway(folder: Path) -> None:
    """Tell the gateway of this data folder that its journal has new jobs."""
    wakeups = CommandWakeups(folder)
    with wakeups.socket:
        wakeups.send(NEW_JOBS)


def _bound_socket() -> socket.socket:
    bound = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    bound.bind((LOOPBACK, 0))
    return bound
