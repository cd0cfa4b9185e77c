"""Telling other systems that a job has ended, at least once, signed as the Standard Webhooks specification has it."""

import hmac
from base64 import b64encode
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from time import time
from typing import Literal, Self

import urllib3
from pydantic import BaseModel

from pandfog.errors import JobStateError
from pandfog.fog.settings import Webhook
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.jobs.job import Job, State
from pandfog_edge.loops import Retries
from pandfog_edge.telemetry import log, log_error

TIMEOUT_S, LONGEST_PAUSE_S = 10.0, 300.0


class Ended(BaseModel, frozen=True):
    """It names no patient: a receiver asks the API for that."""

    type: Literal["job.ended"] = "job.ended"
    timestamp: datetime
    job: str
    state: State
    ct_grade: int | None
    involved_percent: float | None
    supersedes: str | None
    withdrawn: bool
    """Its patient was corrected before it ended, so its figures are not to be used."""

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(
            timestamp=datetime.fromtimestamp(job.ended_at or 0, UTC),
            job=job.id,
            state=job.state,
            ct_grade=job.finding.ct_grade if job.finding else None,
            involved_percent=job.finding.total_percent if job.finding else None,
            supersedes=job.supersedes,
            withdrawn=job.withdrawn,
        )


class Webhooks:
    def __init__(self, data: DataFolder) -> None:
        self._journal, self._hooks = (
            data.journal,
            {hook.url: hook for hook in data.settings.webhooks},
        )
        self._retries, self._http = (
            Retries(LONGEST_PAUSE_S),
            urllib3.PoolManager(retries=False, timeout=TIMEOUT_S),
        )
        self._failures: Counter[str] = Counter()
        """By job: one that a receiver keeps refusing goes to the back."""

    def call_due(self) -> None:
        """A receiver that is down holds up no other. One that is no longer in the settings is dropped."""
        if any(map(self._retries.is_due, self._hooks)):
            for job in sorted(
                self._journal.with_hooks_due(), key=lambda job: self._failures[job.id]
            ):
                left = tuple(
                    url
                    for url in job.hooks_due
                    if url in self._hooks and not self._told(self._hooks[url], job)
                )
                if left != job.hooks_due:
                    with suppress(JobStateError):  # it was deleted meanwhile
                        self._journal.note(job.id, hooks_due=left)

    def _told(self, hook: Webhook, job: Job) -> bool:
        if not self._retries.is_due(hook.url):
            return False
        body, now = Ended.of(job).model_dump_json(), str(int(time()))
        signature = hmac.digest(
            hook.secret.get_secret_value().encode(), f"{job.id}.{now}.{body}".encode(), "sha256"
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": job.id,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{b64encode(signature).decode()}",
        }
        try:
            answer = self._http.request(
                "POST", hook.url, body=body, headers=headers, preload_content=False
            )
            answer.close()
            if 200 <= answer.status < 300:
                self._retries.forget(hook.url)
                return True
            log("webhook refused", job=job.id, status=answer.status)
        except urllib3.exceptions.HTTPError as error:
            log_error("webhook failed", error, job=job.id)
        self._retries.postpone(hook.url)
        self._failures[job.id] += 1
        return False
