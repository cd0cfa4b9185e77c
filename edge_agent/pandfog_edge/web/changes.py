"""Wakes the API's event streams when one of the gateway's threads changes a job."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from secrets import token_hex
from threading import Lock

RECHECK_S = 1.0
"""A stream also wakes this often, to notice that its token has expired or its client has left."""


class Changes:
    """Passes change notifications from threads to asyncio tasks."""

    def __init__(self) -> None:
        self._wakers: set[Callable[[], object]] = set()
        self._lock = Lock()
        self.revision = token_hex(8)
        """Differs after each change, and after a restart."""

    def announce(self) -> None:
        """Wake every watcher. This may be called from any thread."""
        with self._lock:
            self.revision = token_hex(8)
            for wake in self._wakers:
                with suppress(RuntimeError):  # the server's event loop has closed
                    wake()

    async def watch(self) -> AsyncIterator[None]:
        """Yield at once, and then whenever something may have changed since the last yield."""
        changed = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        with self._lock:
            self._wakers.add(wake)
        try:
            while True:
                changed.clear()
                yield
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), RECHECK_S)
        finally:
            with self._lock:
                self._wakers.discard(wake)
