"""An agent's SQS queues: the site queue, which leads to the broker, and the agent's own."""

import socket
from collections.abc import Callable
from functools import cached_property
from urllib.parse import urlsplit
from uuid import uuid4

from botocore.config import Config

from pandfog.fog import names
from pandfog.fog.bucket import Bucket
from pandfog.fog.messages import TO_AGENT, ToAgent, ToBroker, parse
from pandfog.fog.settings import CloudSettings
from pandfog_edge.fog.credentials import aws_session
from pandfog_edge.loops import Loop
from pandfog_edge.telemetry import BYTES, CLOUD_UP, DROPPED

LONG_POLL_S = 20


def _client_config(read_timeout_s: float) -> Config:
    """Return a client configuration with short timeouts and few attempts.

    The agent's loops retry anyway, and the gateway waits for a call to fail before it falls back to
    computing locally.
    """
    return Config(
        connect_timeout=4,
        read_timeout=read_timeout_s,
        retries={"mode": "standard", "total_max_attempts": 2},
    )


class BrokerLink:
    """Sends messages to the broker, and passes those that it receives to `listeners`."""

    def __init__(self, agent: str, settings: CloudSettings) -> None:
        self.settings, self._agent = settings, agent
        self._session = aws_session(agent, settings)
        self._sender = self._session.client(
            "sqs", endpoint_url=settings.endpoint, config=_client_config(8)
        )
        self._receiver = self._session.client(
            "sqs", endpoint_url=settings.endpoint, config=_client_config(LONG_POLL_S + 8)
        )
        self.up = True
        """Whether SQS accepted the last message."""
        self.listeners: list[Callable[[ToAgent], None]] = []
        self.loop = Loop(self._receive, 0, drains=False)

    def send(self, message: ToBroker) -> None:
        """Send a message to the site queue, and record in `up` whether that succeeded."""
        body = message.model_dump_json()
        try:
            self._sender.send_message(
                QueueUrl=self.site_queue,
                MessageBody=body,
                MessageGroupId="site",
                MessageDeduplicationId=uuid4().hex,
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
        """Return the LAN address from which this machine reaches the cloud.

        Connecting a UDP socket selects the route without sending anything.
        """
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((urlsplit(self._sender.meta.endpoint_url).hostname, 443))
            return str(probe.getsockname()[0])

    @cached_property
    def site_queue(self) -> str:
        """The URL of the queue that the broker reads for this site."""
        return self._sender.get_queue_url(
            QueueName=names.site_queue(self.settings.fleet, self.settings.site)
        )["QueueUrl"]

    @cached_property
    def own_queue(self) -> str:
        """The URL of the queue on which this agent receives messages."""
        return self._sender.get_queue_url(QueueName=self.settings.thing(self._agent))["QueueUrl"]

    def bucket(self, read_timeout_s: float) -> Bucket:
        """Return a client for the fleet's S3 bucket."""
        client = self._session.client(
            "s3", endpoint_url=self.settings.endpoint, config=_client_config(read_timeout_s)
        )
        return Bucket(client, self.settings.bucket)

    def _receive(self) -> bool:
        """Long-poll the agent's queue once, dispatch the messages, and then delete them."""
        received = self._receiver.receive_message(
            QueueUrl=self.own_queue,
            WaitTimeSeconds=LONG_POLL_S,
            MaxNumberOfMessages=10,
            MessageSystemAttributeNames=["SentTimestamp", "ApproximateFirstReceiveTimestamp"],
        ).get("Messages", [])
        for item in received:
            # Both timestamps come from SQS, because this machine's clock may be wrong.
            sent, seen = (
                int(item["Attributes"][key])
                for key in ("SentTimestamp", "ApproximateFirstReceiveTimestamp")
            )
            BYTES.labels("sqs").inc(len(item["Body"]))
            message = parse(TO_AGENT, item["Body"], (seen - sent) / 1000)
            if isinstance(message, str):
                DROPPED.labels(message).inc()
            else:
                for listener in self.listeners:
                    listener(message)
        if received:
            handles = enumerate(item["ReceiptHandle"] for item in received)
            self._receiver.delete_message_batch(
                QueueUrl=self.own_queue,
                Entries=[{"Id": str(i), "ReceiptHandle": handle} for i, handle in handles],
            )
        return True
