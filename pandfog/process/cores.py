"""Thread pools. Decoders, Pillow, zlib and ONNX Runtime all release the interpreter lock."""

import atexit
import gc
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_limit: int | None = None


def limit_cores(cores: int | None) -> None:
    """Use at most this many cores, from now on and in the whole process."""
    global _limit
    _limit = cores


def tune_interpreter() -> None:
    """Tune a process that is PANDFOG's own, which makes many objects and little garbage."""
    # OpenBLAS's idle threads would spin while numpy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Pydantic would look through every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def available_cores() -> int:
    """The number of cores that this process may use, within `limit_cores`."""
    present = os.process_cpu_count() or 1
    return min(present, _limit or present)


@contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A pool with one thread per core. After an error or Ctrl-C, work not yet begun is dropped."""
    pool = ThreadPoolExecutor(threads or available_cores())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
