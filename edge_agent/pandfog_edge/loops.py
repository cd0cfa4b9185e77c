"""An agent is a handful of loops, each on its own thread. None dies of an error: it logs it and goes round again."""

import threading
from collections.abc import Callable
from time import monotonic

from pandfog_edge.telemetry import log_error

RETRY_S = (0.5, 30.0)


class Retries:
    """Gives each failing job its own, growing pause, so that it holds up no other."""

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self._pauses: dict[str, tuple[float, float]] = {}

    def is_due(self, job: str) -> bool:
        return monotonic() >= self._pauses.get(job, (0, 0))[0]

    def postpone(self, job: str) -> None:
        pause_s = min(max(RETRY_S[0], 2 * self._pauses.get(job, (0, 0))[1]), self._longest_s)
        self._pauses[job] = monotonic() + pause_s, pause_s

    def forget(self, job: str) -> None:
        self._pauses.pop(job, None)


class Loop:
    """Calls `step` again at once while it returns True, and otherwise after `pause_s` or when woken."""

    def __init__(
        self, step: Callable[[], bool | None], pause_s: float, *, drains: bool = True
    ) -> None:
        self._step, self._pause_s, self._drains = step, pause_s, drains
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=step.__qualname__, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped.set()
        self._woken.set()

    def join(self, timeout_s: float) -> None:
        """Wait for the step in hand, unless it is of a kind that may be dropped."""
        if self._drains and self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        retry_s = RETRY_S[0]
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                busy, retry_s = self._step(), RETRY_S[0]
            except Exception as error:
                log_error("step failed", error, step=self._thread.name)
                self._stopped.wait(retry_s)
                retry_s = min(1.5 * retry_s, RETRY_S[1])
            else:
                if not busy and not self._stopped.is_set():
                    self._woken.wait(self._pause_s)
