"""Threads. Decoders, Pillow, zlib and ONNX Runtime all release the interpreter lock."""

import atexit
import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_limit: int | None = None


def limit_cores(cores: int | None) -> None:
    """Lend only this many, from now on and in the whole process."""
    global _limit
    _limit = cores


def tune_interpreter() -> None:
    """For a process that is PANDFOG's own, which makes many objects and little garbage."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin while numpy loads
    os.environ.setdefault(
        "PYDANTIC_DISABLE_PLUGINS", "1"
    )  # it would look through every installed package
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def available_cores() -> int:
    present = os.process_cpu_count() or 1
    return min(present, _limit or present)


@contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A thread a core. After an error or Ctrl-C, work that has not begun is dropped."""
    pool = ThreadPoolExecutor(threads or available_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
