"""Reading the messages in an SQS event, and reporting which of them failed."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from time import time
from typing import Any

from aws_lambda_powertools import Logger, single_metric
from aws_lambda_powertools.metrics import MetricUnit
from pydantic import TypeAdapter

from pandfog.fog.messages import parse
from pandfog_functions.metrics import Metric

logger = Logger(service="pandfog")

Record = dict[str, Any]


class Batch:
    """The records of one SQS event, and which of them have failed."""

    def __init__(self, event: dict[str, Any], context: object) -> None:
        self.records: list[Record] = event["Records"]
        self._failed: list[Record] = []
        logger.append_keys(request_id=getattr(context, "aws_request_id", None))

    def messages[M](self, expected: TypeAdapter[M]) -> Iterator[tuple[M, Record]]:
        """Yield each usable message with its record.

        The other records are counted and acknowledged, so that they don't block the queue.
        """
        for record in self.records:
            message = parse(expected, record["body"], time() - sent_at(record))
            if isinstance(message, str):
                drop(message, record)
            else:
                yield message, record

    @contextmanager
    def attempt(self, *records: Record) -> Iterator[None]:
        """If the block raises, mark these records as failed, so that SQS redelivers only them.

        The error's text is not logged, since it may hold a file's name or a patient's.
        """
        try:
            yield
        except Exception as error:
            code = (getattr(error, "response", None) or {}).get("Error", {}).get("Code")
            trace = [
                f"{frame.filename}:{frame.lineno}"
                for frame in traceback.extract_tb(error.__traceback__)
            ]
            logger.error("failed", error=type(error).__name__, code=code, trace=trace)
            count(Metric.FAILED_MESSAGES, len(records))
            self._failed += records

    def response(self) -> dict[str, Any]:
        """Return the partial batch response that Lambda expects."""
        return {
            "batchItemFailures": [
                {"itemIdentifier": record["messageId"]} for record in self._failed
            ]
        }


def sent_at(record: Record) -> float:
    """Return when SQS received the record, in seconds since the epoch."""
    return int(record["attributes"]["SentTimestamp"]) / 1000


def drop(why: str, record: Record) -> None:
    """Log and count a record that will not be processed."""
    logger.warning("message dropped", why=why, queue=record["eventSourceARN"])
    count(Metric.DROPPED_MESSAGES)


def count(metric: Metric, value: int = 1, **dimensions: str) -> None:
    """Add to a CloudWatch metric, by printing it in the embedded metric format."""
    with single_metric(metric.value, MetricUnit.Count, value, default_dimensions=dimensions):
        pass
