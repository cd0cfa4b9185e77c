"""The names of queues and objects. Site and agent names can't hold `_`, so no site's prefix matches another's."""

from typing import Annotated

from pydantic import StringConstraints

Name = Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*$", max_length=24)]
RandomId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

DEFAULT_FLEET = "pandfog"
CLOUD = "(cloud)"
"""Stands for the inference function wherever an agent's name could."""
MODELS_PREFIX = "models/"
CURRENT_MODEL_KEY = f"{MODELS_PREFIX}current"
SITES_PREFIX = "sites/"
SLABS, LABELS = "slabs", "labels"
"""The two parts of a job, in S3 as on its gateway."""


def site_queue(fleet: str, site: str) -> str:
    return f"{fleet}_{site}.fifo"


def site_of_queue(arn: str) -> str:
    return arn.rpartition("_")[2].removesuffix(".fifo")


def agent_queue(fleet: str, site: str, agent: str) -> str:
    return f"{fleet}_{site}_{agent}"


def inference_queue(fleet: str) -> str:
    return f"{fleet}-inference"


def site_prefix(site: str) -> str:
    return f"{SITES_PREFIX}{site}/"


def job_prefix(site: str, job: str) -> str:
    return f"{site_prefix(site)}jobs/{job}/"


def model_key(sha256: str) -> str:
    return f"{MODELS_PREFIX}{sha256}.zip"
