"""What the stack tells each function. It arrives as JSON in one variable, and is checked at start."""

import os
from typing import Self

from pydantic import BaseModel

from pandfog.fog.names import Name
from pandfog.fog.policy import CloudSpeed, SitePolicy

VARIABLE = "PANDFOG_FUNCTION"
METRICS_NAMESPACE = "Pandfog"


class Environment(BaseModel, frozen=True):
    @classmethod
    def read(cls) -> Self:
        return cls.model_validate_json(os.environ[VARIABLE])

    def variables(self) -> dict[str, str]:
        return {VARIABLE: self.model_dump_json(exclude_defaults=True)}


class BrokerEnvironment(Environment, frozen=True):
    fleet: Name
    table: str
    queue_url_prefix: str
    """A queue's URL is this, then its name."""
    sites: dict[Name, SitePolicy]
    cloud: CloudSpeed = CloudSpeed()


class InferenceEnvironment(Environment, frozen=True):
    bucket: str
