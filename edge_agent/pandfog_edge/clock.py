"""Time for timers, on a machine whose clock may be set back, as a Raspberry Pi's is when it starts with no battery."""

from threading import Lock
from time import monotonic, time


class SteadyClock:
    """Seconds since 1970 that never run backwards. While the system's clock is behind, they go on at their own pace.

    `at_least` is a reading from before the last stop.
    """

    def __init__(self, at_least: float = 0) -> None:
        self._offset_s, self._lock = at_least - monotonic(), Lock()

    def __call__(self) -> float:
        with self._lock:
            elapsed_s = monotonic()
            self._offset_s = max(self._offset_s, time() - elapsed_s)
            return elapsed_s + self._offset_s


def clock_setting() -> str:
    """Changes when the system's clock is set. As part of a rate limit's key, it ends the windows from before."""
    return str(round((time() - monotonic()) / 10))
