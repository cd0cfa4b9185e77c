"""The `pandfog` entry of `cdk.json`'s context."""

from collections import Counter
from typing import Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from pandfog.errors import SettingsError, list_problems
from pandfog.fog import DEFAULT_FLEET
from pandfog.fog.names import Name
from pandfog.fog.policy import SitePolicy

SITES_PER_STACK = 40
"""The most sites that fit in one stack.

CloudFormation allows 500 resources. A site takes up to 10, and the rest of the tier under 50.
"""


class SiteConfig(SitePolicy, frozen=True):
    """One site's entry: its name, its placement policy and the resources that it needs."""

    name: Name
    gateway: bool = True
    """Whether the site has a gateway. If so, an alarm fires when the gateway goes silent."""
    inbox: bool = False
    group: Name | None = None
    """The sites of a group have a stack of their own."""

    @model_validator(mode="after")
    def _inbox_may_use_the_cloud(self) -> Self:
        if self.inbox and self.cloud == "never":
            raise ValueError(
                f"{self.name} has an inbox, which sends whole scans to the cloud, and cloud = never"
            )
        return self

    def policy(self) -> SitePolicy:
        """Return only the placement policy, which is what the functions are given."""
        return SitePolicy(**self.model_dump(include=set(SitePolicy.model_fields)))


class TrainingConfig(BaseModel, frozen=True, extra="forbid"):
    """The instances and the container image for training on AWS Batch."""

    instance_types: tuple[str, ...] = Field(default=("g5.2xlarge", "g6.2xlarge"), min_length=1)
    max_vcpus: int = Field(default=16, ge=8)
    image: str = "public.ecr.aws/docker/library/python:3.14-slim-trixie"


class TierConfig(BaseModel, frozen=True, extra="forbid"):
    """The settings of a cloud tier. Each attribute is also a keyword argument.

    Attributes:
        fleet: The name that the tier's queues, alarms and metrics are named after.
        sites: At least one site, each a `SiteConfig` or a dictionary of its fields.
        concurrency: How many copies of the inference function may run at once.
        inbox_concurrency: How many copies of the inbox function may run at once.
        email: An address to subscribe to alarms and budget notices.
        budget_usd: The monthly budget, in US dollars. It sends notices and stops nothing.
        results_days: How many days the inbox's results are kept.
        training: If set, the CDK app adds a stack for training on Spot GPUs.

    Raises:
        pydantic.ValidationError: A value is invalid or unknown, a site is listed twice, or one
            stack would hold more than `SITES_PER_STACK` sites.
    """

    fleet: Name = DEFAULT_FLEET
    sites: tuple[SiteConfig, ...] = Field(min_length=1)
    concurrency: int = Field(default=10, ge=2, le=1000)
    inbox_concurrency: int = Field(default=2, ge=2, le=1000)
    email: str | None = Field(default=None, pattern=r"^[^@\s]+@[^@\s]+$")
    budget_usd: float = Field(default=50, gt=0)
    results_days: int = Field(default=30, ge=1)
    training: TrainingConfig | None = None

    @model_validator(mode="after")
    def _sites_fit(self) -> Self:
        for name, count in Counter(site.name for site in self.sites).items():
            if count > 1:
                raise ValueError(f"the site {name} is listed twice")
        ((group, count),) = Counter(site.group for site in self.sites).most_common(1)
        if count > SITES_PER_STACK:
            which = f"are in the group {group}" if group else "have no group"
            raise ValueError(
                f"{count} sites {which}, and one stack holds {SITES_PER_STACK}; "
                "give the newest another"
            )
        return self

    @classmethod
    def read(cls, context: object) -> Self:
        """Validate the `pandfog` entry of a CDK context.

        Args:
            context: The entry as a dictionary or as JSON text, or None if it is missing.

        Returns:
            The validated settings.

        Raises:
            SettingsError: The entry is missing or invalid.
        """
        if context is None:
            raise SettingsError('cdk.json has no "pandfog" in its "context"', "See docs/cloud.md.")
        try:
            return (
                cls.model_validate_json(context)
                if isinstance(context, str)
                else cls.model_validate(context)
            )
        except ValidationError as error:
            raise SettingsError(
                f"cdk.json, context.pandfog: {list_problems(error.errors())}", "See docs/cloud.md."
            ) from error
