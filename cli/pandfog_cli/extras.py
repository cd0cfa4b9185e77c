"""A clear error for commands that need an optional extra which is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pandfog.errors import SettingsError
from pandfog.process.memory import keep_freed_memory


@contextmanager
def extra(name: str, *in_children: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says which extra to install.

    `in_children` are modules that only the command's child processes import.
    """
    if name in ("train", "federated"):
        keep_freed_memory()  # before JAX starts its threads
    try:
        for module in in_children:
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)
        yield
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"This command needs the '{name}' extra ({error.name} is missing)",
            f"In the checkout, run: pip install '.[{name}]'",
        ) from error
