"""An agent's two queues: the site's, to the broker, and its own."""

import socket
from collections.abc import Callable
from functools import cached_property
from urllib.parse import urlsplit
from uuid import uuid4

import boto3
from botocore.config import Config

from pandfog.fog import names
from pandfog.fog.messages import STALE_AFTER_S, TO_AGENT, ToAgent, ToBroker, parse
from pandfog.fog.settings import CloudSettings
from pandfog_edge.loops import Loop
from pandfog_edge.telemetry import BYTES, CLOUD_UP, DROPPED

LONG_POLL_S = 20


def client_config(read_timeout_s: float) -> Config:
    """Short and few tries: the agent's loops come round again, and its last resort waits on the verdict."""
    return Config(connect_timeout=4, read_timeout=read_timeout_s, retries={"mode": "standard", "total_max_attempts": 2})


class BrokerLink:
    def __init__(self, agent: str, settings: CloudSettings) -> None:
        self.settings, self._agent = settings, agent
        self.session = boto3.Session(region_name=settings.region)
        self._sender = self.session.client("sqs", endpoint_url=settings.endpoint, config=client_config(8))
        self._receiver = self.session.client(
            "sqs", endpoint_url=settings.endpoint, config=client_config(LONG_POLL_S + 8)
        )
        self.up = True
        """Whether the last message was taken."""
        self.listeners: list[Callable[[ToAgent], None]] = []
        self.loop = Loop(self._receive, 0, drains=False)

    def send(self, message: ToBroker) -> None:
        body = message.model_dump_json()
        try:
            _ = self._own_queue  # so that the answer has somewhere to go
            self._sender.send_message(
                QueueUrl=self.site_queue, MessageBody=body, MessageGroupId="site", MessageDeduplicationId=uuid4().hex
            )
        except Exception:
            self.up = False
            raise
        else:
            self.up = True
            BYTES.labels("sqs").inc(len(body))
        finally:
            CLOUD_UP.set(self.up)

    def own_address(self) -> str:
        """The one by which this box reaches the cloud, so on the clinic's LAN. Connecting by UDP sends nothing."""
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(self._sender.meta.endpoint_url).hostname, 443))
            return str(probe.getsockname()[0])

    @cached_property
    def site_queue(self) -> str:
        return self._sender.get_queue_url(QueueName=names.site_queue(self.settings.fleet, self.settings.site))[
            "QueueUrl"
        ]

    @cached_property
    def _own_queue(self) -> str:
        return self._sender.create_queue(
            QueueName=names.agent_queue(self.settings.fleet, self.settings.site, self._agent),
            Attributes={
                "MessageRetentionPeriod": str(round(STALE_AFTER_S)),
                "VisibilityTimeout": "2",
                "SqsManagedSseEnabled": "true",
            },
        )["QueueUrl"]

    def _receive(self) -> bool:
        try:
            received = self._receiver.receive_message(
                QueueUrl=self._own_queue,
                WaitTimeSeconds=LONG_POLL_S,
                MaxNumberOfMessages=10,
                MessageSystemAttributeNames=["SentTimestamp", "ApproximateFirstReceiveTimestamp"],
            ).get("Messages", [])
        except self._receiver.exceptions.QueueDoesNotExist:
            self.__dict__.pop("_own_queue", None)  # to be made again
            raise
        for item in received:
            # Both times are SQS's: a box's own clock may be anything.
            sent, seen = (int(item["Attributes"][key]) for key in ("SentTimestamp", "ApproximateFirstReceiveTimestamp"))
            BYTES.labels("sqs").inc(len(item["Body"]))
            if isinstance(message := parse(TO_AGENT, item["Body"], (seen - sent) / 1000), str):
                DROPPED.labels(message).inc()
            else:
                for listener in self.listeners:
                    listener(message)
        if received:
            handles = enumerate(item["ReceiptHandle"] for item in received)
            self._receiver.delete_message_batch(
                QueueUrl=self._own_queue, Entries=[{"Id": str(i), "ReceiptHandle": handle} for i, handle in handles]
            )
        return True
