"""What the operator of the cloud tier decides for each site."""

from typing import Literal

from pydantic import BaseModel, Field

INBOX_MAX_BYTES, INBOX_MAX_SLICES = 800_000_000, 2000
INBOX_TRIES = 2
"""A file that has killed the function this often is refused unread."""


class SitePolicy(BaseModel, frozen=True, extra="forbid"):
    """When a site's slabs may be labelled in the cloud."""

    cloud: Literal["fallback", "never", "always"] = "fallback"
    target_s: float = Field(default=60.0, gt=0)
    """Under `fallback`, the cloud gets only slabs that the site would finish later than this."""


class CloudSpeed(BaseModel, frozen=True, extra="forbid"):
    """What the broker expects of one copy of the inference function."""

    megapixels_per_s: float = Field(default=3.0, gt=0)
    cold_start_s: float = Field(default=2.0, ge=0)
    overhead_s: float = Field(default=1.0, ge=0)
    """The time that queues, S3 and the gateway's polling add."""
    concurrency: int = Field(default=10, ge=2, le=1000)
