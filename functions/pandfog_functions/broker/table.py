"""Schedules in DynamoDB: one item a site, replaced only by whoever read the latest."""

import zlib
from typing import TYPE_CHECKING
from uuid import uuid4

from pandfog_functions.broker.schedule import Schedule

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient


class ScheduleTable:
    def __init__(self, client: DynamoDBClient, name: str) -> None:
        self._client, self._name = client, name

    def load(self, site: str) -> tuple[Schedule, str]:
        """The schedule and its revision. One that is absent, or unreadable to this release, starts afresh."""
        item = self._client.get_item(
            TableName=self._name, Key={"site": {"S": site}}, ConsistentRead=True
        ).get("Item", {})
        revision = item.get("revision", {}).get("S", "none")
        try:
            return Schedule.model_validate_json(zlib.decompress(item["schedule"]["B"])), revision
        except KeyError, ValueError, zlib.error:
            return Schedule(), revision

    def store(self, site: str, schedule: Schedule, revision_read: str) -> None:
        packed = zlib.compress(
            schedule.model_dump_json().encode(), 1
        )  # writes are billed by the kilobyte
        self._client.put_item(
            TableName=self._name,
            Item={"site": {"S": site}, "revision": {"S": uuid4().hex}, "schedule": {"B": packed}},
            ConditionExpression="attribute_not_exists(revision) OR revision = :read",
            ExpressionAttributeValues={":read": {"S": revision_read}},
        )
