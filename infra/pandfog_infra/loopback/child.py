"""Runs `module:function ARGUMENT...` in a process that ends when its parent does, however the parent ends."""

import os
import sys
from pkgutil import resolve_name
from threading import Thread


def _end_with_parent() -> None:
    while os.read(0, 1):  # the parent holds the other end of this pipe, and never writes
        pass
    os._exit(0)


if __name__ == "__main__":
    Thread(target=_end_with_parent, daemon=True).start()
    resolve_name(sys.argv[1])(*sys.argv[2:])
