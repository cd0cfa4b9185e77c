"""The `pandfog` entry of `cdk.json`'s context."""

from collections import Counter
from typing import Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from pandfog.errors import SettingsError, first_problem
from pandfog.fog.names import DEFAULT_FLEET, Name
from pandfog.fog.policy import SitePolicy


class SiteConfig(SitePolicy, frozen=True):
    name: Name

    def policy(self) -> SitePolicy:
        return SitePolicy(**self.model_dump(include=set(SitePolicy.model_fields)))


class TierConfig(BaseModel, frozen=True, extra="forbid"):
    fleet: Name = DEFAULT_FLEET
    sites: tuple[SiteConfig, ...] = Field(min_length=1)
    concurrency: int = Field(default=10, ge=2, le=1000)
    """How many copies of the inference function may run at once."""

    @model_validator(mode="after")
    def _sites_differ(self) -> Self:
        if twice := [name for name, count in Counter(site.name for site in self.sites).items() if count > 1]:
            raise ValueError(f"the site {twice[0]} is listed twice")
        return self

    @classmethod
    def read(cls, context: object) -> Self:
        try:
            return cls.model_validate_json(context) if isinstance(context, str) else cls.model_validate(context or {})
        except ValidationError as error:
            raise SettingsError(f"cdk.json, context.pandfog: {first_problem(error)}", "See docs/cloud.md.") from error
