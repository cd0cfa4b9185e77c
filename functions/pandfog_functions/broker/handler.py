"""The broker's Lambda handler: it loads a schedule, adjudicates, stores it and sends messages."""

from collections import defaultdict
from functools import cache
from time import perf_counter
from typing import Any

import boto3
from botocore.config import Config

from pandfog.fog import names
from pandfog.fog.messages import TO_BROKER, Message, Offer, Plan, ToBroker
from pandfog_functions.broker.adjudication import Site, adjudicate
from pandfog_functions.broker.table import ScheduleTable
from pandfog_functions.environment import BrokerEnvironment
from pandfog_functions.metrics import Metric
from pandfog_functions.records import Batch, Record, count, drop, logger, sent_at

SQS_BATCH = 10


class Broker:
    """Connects the adjudication to DynamoDB and SQS."""

    def __init__(self, environment: BrokerEnvironment) -> None:
        config = Config(
            connect_timeout=1, read_timeout=2, retries={"mode": "standard", "max_attempts": 2}
        )
        self.environment = environment
        self._table = ScheduleTable(boto3.client("dynamodb", config=config), environment.table)
        self._sqs = boto3.client("sqs", config=config)

    def serve(self, name: str, batch: list[tuple[ToBroker, float]]) -> None:
        """Adjudicate one site's messages, each given with the time when it was sent.

        Sending comes last. If it fails, an assignment that was stored but not sent only leaves a
        lease that expires.
        """
        started, fleet = perf_counter(), self.environment.fleet
        site = Site(name, self.environment.sites[name], self.environment.cloud)
        schedule, revision = self._table.load(name)
        outbox: dict[str, list[Message]] = defaultdict(list)
        for message, now in batch:
            outcome = adjudicate(schedule, message, now, site)
            schedule = outcome.schedule
            for agent, answer in outcome.to_agents:
                outbox[names.agent_queue(fleet, name, agent)].append(answer)
            for invoke in outcome.to_function:
                outbox[names.inference_queue(fleet)].append(invoke)
        self._table.store(name, schedule, revision)
        adjudication_ms = round(1000 * (perf_counter() - started), 2)
        for queue, answers in outbox.items():
            self._send(queue, answers)
            for plan in answers:
                if isinstance(plan, Plan):
                    logger.info(
                        "decided",
                        site=name,
                        job=plan.job,
                        reason=plan.reason,
                        adjudication_ms=adjudication_ms,
                    )

    def _send(self, queue: str, answers: list[Message]) -> None:
        """Send messages in batches. A missing queue or a failed entry is logged, not raised."""
        for start in range(0, len(answers), SQS_BATCH):
            bodies = enumerate(
                answer.model_dump_json() for answer in answers[start : start + SQS_BATCH]
            )
            try:
                sent = self._sqs.send_message_batch(
                    QueueUrl=self.environment.queue_url_prefix + queue,
                    Entries=[{"Id": str(number), "MessageBody": body} for number, body in bodies],
                )
            except self._sqs.exceptions.QueueDoesNotExist:
                logger.warning("no such queue", queue=queue)
                return
            if unsent := sent.get("Failed"):
                logger.error("not sent", queue=queue, code=unsent[0]["Code"])
                count(Metric.FAILED_MESSAGES, len(unsent))


@cache
def _broker() -> Broker:
    return Broker(BrokerEnvironment.read())


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    """Handle a batch of SQS messages from agents, and return a partial batch response.

    The site is identified by the queue that a message came through, never by its content. A site's
    messages are stored together, so they fail together, which keeps their order.
    """
    batch, broker = Batch(event, context), _broker()
    by_site: dict[str, list[tuple[ToBroker, Record]]] = defaultdict(list)
    for message, record in batch.messages(TO_BROKER):
        if (site := names.site_of_queue(record["eventSourceARN"])) in broker.environment.sites:
            by_site[site].append((message, record))
        else:
            drop("unknown site", record)
    for site, heard in by_site.items():
        with batch.attempt(*(record for _, record in heard)):
            broker.serve(site, [(message, sent_at(record)) for message, record in heard])
        if offers := sum(isinstance(message, Offer) for message, _ in heard):
            count(Metric.GATEWAY_OFFERS, offers, site=site)
    return batch.response()
