"""Time for timers on a machine whose clock may be set back.

This happens when a Raspberry Pi starts without a clock battery.
"""

from threading import Lock
from time import monotonic, time


class SteadyClock:
    """A clock, in seconds since 1970, that never runs backwards.

    While the system clock is behind, this one advances with the monotonic clock. `at_least` is a
    reading saved before the last shutdown.
    """

    def __init__(self, at_least: float = 0) -> None:
        self._offset_s, self._lock = at_least - monotonic(), Lock()

    def __call__(self) -> float:
        with self._lock:
            elapsed_s = monotonic()
            self._offset_s = max(self._offset_s, time() - elapsed_s)
            return elapsed_s + self._offset_s


def clock_setting() -> str:
    """Return a value that changes whenever the system clock is set.

    Including it in a rate limit's key discards the windows that began before the change.
    """
    return str(round((time() - monotonic()) / 10))
