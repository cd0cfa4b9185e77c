"""A stand-in for a Lambda event source mapping."""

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
    """Poll a queue forever, and call the function's real handler with an SQS event.

    As in Lambda, the messages that the handler reports as failed, or all of them if it raises,
    are delivered again after a while.
    """
    function, sqs = FUNCTIONS[function_name], boto3.client("sqs")
    handler = handler or resolve_name(function.handler)
    queue = sqs.get_queue_attributes(QueueUrl=queue_url, AttributeNames=["QueueArn"])
    arn = queue["Attributes"]["QueueArn"]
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
    """Convert a received message to a record of a Lambda SQS event."""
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
