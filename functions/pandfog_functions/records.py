"""From an SQS event to messages."""

from collections.abc import Iterator
from time import time
from typing import Any, TypeVar

from aws_lambda_powertools import Logger, Metrics
from aws_lambda_powertools.metrics import MetricUnit
from pydantic import TypeAdapter

from pandfog.fog.messages import parse
from pandfog_functions.environment import METRICS_NAMESPACE

logger = Logger(service="pandfog")
metrics = Metrics(namespace=METRICS_NAMESPACE, service="pandfog")

_M = TypeVar("_M")
Record = dict[str, Any]


def messages(event: dict[str, Any], expected: TypeAdapter[_M]) -> Iterator[tuple[_M, Record]]:
    """The usable messages of an event. The rest are counted and acknowledged, so that they block nothing."""
    for record in event["Records"]:
        message = parse(expected, record["body"], time() - sent_at(record))
        if isinstance(message, str):
            drop(message, record)
        else:
            yield message, record


def sent_at(record: Record) -> float:
    return int(record["attributes"]["SentTimestamp"]) / 1000


def drop(why: str, record: Record) -> None:
    logger.warning("message dropped", why=why, queue=record["eventSourceARN"])
    metrics.add_metric("DroppedMessages", MetricUnit.Count, 1)
    metrics.flush_metrics()
