"""What the functions count. The stack's alarms and dashboard read these."""

from enum import StrEnum


class Metric(StrEnum):
    """The names of the CloudWatch metrics."""

    GATEWAY_OFFERS = "GatewayOffers"
    """Counted by site. An idle gateway sends an empty offer at each heartbeat, which counts too."""
    DROPPED_MESSAGES = "DroppedMessages"
    FAILED_MESSAGES = "FailedMessages"
    CLOUD_SLABS = "CloudSlabs"
    FAILED_SLABS = "FailedSlabs"
    INBOX_RESULTS = "InboxResults"
    INBOX_REFUSALS = "InboxRefusals"
