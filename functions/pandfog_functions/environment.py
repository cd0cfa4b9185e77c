"""Each function's settings, which arrive as JSON in one variable and are checked at start."""

import os
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, TypeAdapter

from pandfog.fog.names import Name
from pandfog.fog.policy import CloudSpeed, SitePolicy

VARIABLE = "PANDFOG_FUNCTION"
SITES = TypeAdapter(dict[Name, SitePolicy])
SITES_FILE = "sites.json"


class Environment(BaseModel, frozen=True):
    """The settings that every function has."""

    fleet: Name
    sites_file: Path = Path(SITES_FILE)
    """The file that lists the function's sites.

    It ships beside the code, because all of a function's environment variables share 4 kB.
    """

    @classmethod
    def read(cls) -> Self:
        """Read and validate the settings in this process's environment."""
        return cls.model_validate_json(os.environ[VARIABLE])

    @cached_property
    def sites(self) -> dict[str, SitePolicy]:
        return SITES.validate_json(self.sites_file.read_bytes())

    def variables(self) -> dict[str, str]:
        """Return the environment variables that give a function these settings."""
        return {
            VARIABLE: self.model_dump_json(exclude_defaults=True),
            "POWERTOOLS_METRICS_NAMESPACE": metrics_namespace(self.fleet),
        }


class BrokerEnvironment(Environment, frozen=True):
    table: str
    queue_url_prefix: str
    """A queue's URL is this prefix followed by the queue's name."""
    cloud: CloudSpeed = CloudSpeed()


class InferenceEnvironment(Environment, frozen=True):
    bucket: str


class InboxEnvironment(Environment, frozen=True):
    bucket: str
    inbox_bucket: str


def metrics_namespace(fleet: str) -> str:
    return f"Pandfog/{fleet}"
