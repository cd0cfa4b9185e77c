"""Stands in for a Lambda event source mapping: polls a queue, and calls the real handler with a real SQS event."""

import traceback
from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import boto3

from pandfog_infra.functions import FUNCTIONS

if TYPE_CHECKING:
    from mypy_boto3_sqs.type_defs import MessageTypeDef


def poll(
    function_name: str, queue_url: str, handler: Callable[[Any, None], Any] | None = None
) -> None:
    """As in Lambda, what the handler reports as failed, or all if it raises, comes back after a while."""
    function, sqs = FUNCTIONS[function_name], boto3.client("sqs")
    handler = handler or resolve_name(function.handler)
    arn = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=["QueueArn"])["Attributes"][
        "QueueArn"
    ]
    print("polling")
    while True:
        messages = sqs.receive_message(
            QueueUrl=queue_url,
            WaitTimeSeconds=20,
            MaxNumberOfMessages=function.batch_size,
            MessageSystemAttributeNames=["All"],
        ).get("Messages")
        if not messages:
            continue
        try:
            response = handler(
                {"Records": [sqs_record(message, arn) for message in messages]}, None
            )
        except Exception:
            traceback.print_exc()
            continue
        failed = {failure["itemIdentifier"] for failure in response["batchItemFailures"]}
        if done := [message for message in messages if message["MessageId"] not in failed]:
            sqs.delete_message_batch(
                QueueUrl=queue_url,
                Entries=[{"Id": m["MessageId"], "ReceiptHandle": m["ReceiptHandle"]} for m in done],
            )


def sqs_record(message: MessageTypeDef, queue_arn: str) -> dict[str, Any]:
    return {
        "messageId": message["MessageId"],
        "receiptHandle": message["ReceiptHandle"],
        "body": message["Body"],
        "attributes": message["Attributes"],
        "messageAttributes": {},
        "md5OfBody": message["MD5OfBody"],
        "eventSource": "aws:sqs",
        "eventSourceARN": queue_arn,
        "awsRegion": queue_arn.split(":")[3],
    }
