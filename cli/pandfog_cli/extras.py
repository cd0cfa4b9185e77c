"""Commands that need more than the plain install say so."""

from collections.abc import Iterator
from contextlib import contextmanager

from pandfog.errors import SettingsError


@contextmanager
def extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"This command needs the '{name}' extra ({error.name} is missing)",
            f"In the checkout, run: pip install '.[{name}]'",
        ) from error
