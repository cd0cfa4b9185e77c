"""Logs and metrics.

They carry job ids and error types. An error's text may name a patient, so it is never included.
"""

import logging
import os
import traceback
from pathlib import Path

from prometheus_client import Counter, Gauge, Histogram
from pythonjsonlogger.json import JsonFormatter

JOBS = Counter("pandfog_jobs", "Jobs that have ended", ["state"])
JOB_SECONDS = Histogram(
    "pandfog_job_seconds",
    "From a complete scan to its result",
    buckets=(2, 5, 10, 30, 60, 120, 600),
)
WAITING_SLABS = Gauge("pandfog_waiting_slabs", "Slabs without a verified result")
UNDELIVERED = Gauge(
    "pandfog_undelivered_jobs", "Ended jobs that the results folder or the PACS has not taken"
)
SLABS = Counter("pandfog_slabs", "Verified slab results, by who made them", ["by"])
REFUSED_RESULTS = Counter("pandfog_refused_results", "Slab results that failed verification")
DROPPED = Counter("pandfog_dropped_messages", "Messages dropped unread", ["why"])
BYTES = Counter("pandfog_network_bytes", "Slabs, results and messages moved", ["link"])
ERRORS = Counter("pandfog_errors", "Errors that were logged", ["kind"])
CLOUD_UP = Gauge("pandfog_cloud_up", "Whether the last message to the broker was taken")

_logger = logging.getLogger("pandfog.agent")


def start_logging() -> None:
    """Log one JSON object per line to standard error.

    Records from other libraries are dropped, because they may quote DICOM data.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(
            "{levelname}{message}", style="{", timestamp=True, rename_fields={"levelname": "level"}
        )
    )
    handler.addFilter(logging.Filter(_logger.name))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)


def log(event: str, **fields: object) -> None:
    """Log an event with structured fields."""
    _logger.info(event, extra=fields)


def log_error(event: str, error: BaseException, **fields: object) -> None:
    """Count an error, and log its type and location but not its text."""
    kind = type(error).__name__
    ERRORS.labels(kind).inc()
    where = [
        f"{Path(frame.filename).name}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
    ]
    cause = error if isinstance(error, OSError) else error.__cause__
    reason = os.strerror(cause.errno) if isinstance(cause, OSError) and cause.errno else None
    _logger.warning(event, extra={**fields, "error": kind, "reason": reason, "at": where[-4:]})
