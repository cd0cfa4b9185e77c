"""Rate limits on wrong passwords and client secrets."""

from math import ceil
from time import time

from fastapi import HTTPException
from limits import parse, storage, strategies

from pandfog_edge.clock import clock_setting

PER_ACCOUNT, PER_ADDRESS = parse("5 per minute"), parse("20 per minute")


class Attempts:
    """Limits sign-in attempts per account and per address."""

    def __init__(self) -> None:
        self._limiter = strategies.MovingWindowRateLimiter(storage.MemoryStorage())

    def begin(self, address: str, name: str) -> None:
        """Start an attempt, or raise a 429 error if a limit has been reached.

        The account's count rises before the secret is checked, because otherwise guesses sent at
        the same time would all be allowed.
        """
        for limit, key, allowed in (
            (PER_ADDRESS, _key(address), self._limiter.test),
            (PER_ACCOUNT, _key(name), self._limiter.hit),
        ):
            if not allowed(limit, key):
                wait_s = max(
                    1, ceil(self._limiter.get_window_stats(limit, key).reset_time - time())
                )
                raise HTTPException(
                    429, f"Too many tries. Wait {wait_s} seconds.", {"Retry-After": str(wait_s)}
                )

    def failed(self, address: str) -> None:
        """Count a failure against the caller's address."""
        self._limiter.hit(PER_ADDRESS, _key(address))

    def succeeded(self, name: str) -> None:
        """Reset the account's count."""
        self._limiter.clear(PER_ACCOUNT, _key(name))


def _key(who: str) -> str:
    return f"{clock_setting()} {who.lower()}"
