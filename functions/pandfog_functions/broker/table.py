"""Schedules in DynamoDB."""

import zlib
from typing import TYPE_CHECKING
from uuid import uuid4

from pandfog_functions.broker.schedule import Schedule

if TYPE_CHECKING:
    from mypy_boto3_dynamodb import DynamoDBClient


class ScheduleTable:
    """A table with one item for each site, which is updated with optimistic locking."""

    def __init__(self, client: DynamoDBClient, name: str) -> None:
        self._client, self._name = client, name

    def load(self, site: str) -> tuple[Schedule, str]:
        """Return a site's schedule and its revision.

        A schedule that is absent, or that this release can't read, is replaced by an empty one.
        """
        item = self._client.get_item(
            TableName=self._name, Key={"site": {"S": site}}, ConsistentRead=True
        ).get("Item", {})
        revision = item.get("revision", {}).get("S", "none")
        try:
            return Schedule.model_validate_json(zlib.decompress(item["schedule"]["B"])), revision
        except KeyError, ValueError, zlib.error:
            return Schedule(), revision

    def store(self, site: str, schedule: Schedule, revision_read: str) -> None:
        """Write a schedule. DynamoDB refuses it if the item has changed since `revision_read`."""
        # It is compressed because writes are billed by the kilobyte.
        packed = zlib.compress(schedule.model_dump_json().encode(), 1)
        self._client.put_item(
            TableName=self._name,
            Item={"site": {"S": site}, "revision": {"S": uuid4().hex}, "schedule": {"B": packed}},
            ConditionExpression="attribute_not_exists(revision) OR revision = :read",
            ExpressionAttributeValues={":read": {"S": revision_read}},
        )
