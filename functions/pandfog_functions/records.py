"""From an SQS event to messages, and back to a partial batch response."""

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
    def __init__(self, event: dict[str, Any], context: object) -> None:
        self.records: list[Record] = event["Records"]
        self._failed: list[Record] = []
        logger.append_keys(request_id=getattr(context, "aws_request_id", None))

    def messages[M](self, expected: TypeAdapter[M]) -> Iterator[tuple[M, Record]]:
        """The usable ones. The rest are counted and acknowledged, so that they block nothing."""
        for record in self.records:
            message = parse(expected, record["body"], time() - sent_at(record))
            if isinstance(message, str):
                drop(message, record)
            else:
                yield message, record

    @contextmanager
    def attempt(self, *records: Record) -> Iterator[None]:
        """If the block raises, these records come again, and the batch's others do not.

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
        return {
            "batchItemFailures": [
                {"itemIdentifier": record["messageId"]} for record in self._failed
            ]
        }


def sent_at(record: Record) -> float:
    return int(record["attributes"]["SentTimestamp"]) / 1000


def drop(why: str, record: Record) -> None:
    logger.warning("message dropped", why=why, queue=record["eventSourceARN"])
    count(Metric.DROPPED_MESSAGES)


def count(metric: Metric, value: int = 1, **dimensions: str) -> None:
    with single_metric(metric.value, MetricUnit.Count, value, default_dimensions=dimensions):
        pass
