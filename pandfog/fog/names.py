"""The names of queues and objects.

Site and agent names can't hold `_`, so no site's prefix matches another's.
"""

import re
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from pandfog.errors import SettingsError

NAME_RULE = "a name has up to 24 of a-z and 0-9, with single hyphens between"


def _checked(name: str) -> str:
    if len(name) > 24 or not re.fullmatch("[a-z0-9]+(-[a-z0-9]+)*", name):
        raise ValueError(f"{name[:40]!r} won't do: {NAME_RULE}")
    return name


def require_name(name: str) -> None:
    """Raise `SettingsError` unless this is a valid name for a fleet, site or agent."""
    try:
        _checked(name)
    except ValueError as error:
        raise SettingsError(str(error), "Choose another.") from error


Name = Annotated[str, AfterValidator(_checked)]
RandomId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

CLOUD = "(cloud)"
"""Stands for the inference function wherever an agent's name could."""
MODELS_PREFIX = "models/"
CURRENT_MODEL_KEY = f"{MODELS_PREFIX}current"
SITES_PREFIX = "sites/"
INBOX_PREFIX, RESULTS_PREFIX, TRIES_PREFIX = "inbox/", "results/", "tries/"
SLABS, LABELS = "slabs", "labels"
"""The two parts of a job, in S3 as on its gateway."""


def site_queue(fleet: str, site: str) -> str:
    """The queue through which a site's agents reach the broker."""
    return f"{fleet}_{site}.fifo"


def site_of_queue(arn: str) -> str:
    return arn.rpartition("_")[2].removesuffix(".fifo")


def agent_queue(fleet: str, site: str, agent: str) -> str:
    """The queue through which the broker reaches one agent."""
    return f"{fleet}_{site}_{agent}"


def inference_queue(fleet: str) -> str:
    return f"{fleet}-inference"


def inbox_queue(fleet: str) -> str:
    return f"{fleet}-inbox"


def site_identity(fleet: str, site: str) -> str:
    """The name of a site's role alias and of its policy in AWS IoT."""
    return f"{fleet}_{site}"


def inbox_prefix(site: str) -> str:
    return f"{INBOX_PREFIX}{site}/"


def results_prefix(site: str) -> str:
    return f"{RESULTS_PREFIX}{site}/"


def site_prefix(site: str) -> str:
    return f"{SITES_PREFIX}{site}/"


def job_prefix(site: str, job: str) -> str:
    return f"{site_prefix(site)}jobs/{job}/"


def model_key(sha256: str) -> str:
    return f"{MODELS_PREFIX}{sha256}.zip"
