"""A job: one scan on its way to one result, as the journal keeps it."""

import hashlib
from collections.abc import Iterable
from secrets import token_hex
from time import time
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from pandfog.image.patient import Patient
from pandfog.image.source import Identity
from pandfog.results.wording import person
from pandfog_edge.jobs.finding import Finding

State = Literal["receiving", "received", "computing", "done", "refused", "failed", "cancelled"]
UNFINISHED: tuple[State, ...] = ("receiving", "received", "computing")
NO_RESULT: tuple[State, ...] = ("refused", "failed", "cancelled")
ENDED: tuple[State, ...] = ("done", *NO_RESULT)
UNANSWERED, UNGRADED, PENDING, SET_ASIDE = 400.0, 300.0, -1.0, -2.0
"""Places in the worklist. A graded scan's is its worse lung's percentage."""
MOST_SERIES = 64
"""Of a study's series, as many are remembered. More means that each file has its own UID."""


class Images(BaseModel, frozen=True):
    """Which images a job has, once its scan has been read. UIDs are kept as hashes."""

    chosen_series: str
    series: tuple[str, ...]
    """Every CT series that came with it."""
    slices: int
    """Of the chosen series; 0 for a scan that was refused unread."""


class Job(BaseModel, frozen=True):
    id: str = Field(default_factory=lambda: token_hex(16))
    token: str = Field(default_factory=lambda: token_hex(16))
    state: State = "received"
    cancelled: bool = False
    """Asked for. The job can then end in no other state."""
    attempts: int = 0

    # The scan.
    name: str
    """What the sender called the scan. It may name the patient."""
    input: str = "input"
    """The file or folder, in the job's folder, that holds the scan as it came."""
    fingerprint: str = ""
    """Of the sender's own copy."""
    unattended: bool = False
    """It came from a scanner or the watched folder, so nobody waits for this very job."""
    files_from: float | None = None
    """For a scan from the watched folder, when its files were written."""
    urgent: bool = False
    series: str | None = None
    """The one that was asked for."""
    study: str | None = None
    """A hash of the study's UID."""
    images: Images | None = None
    patient: Patient = Patient()
    """As the scan has it. Of a study that arrives image by image, it is known before the scan is read."""

    # Its place among other jobs. `succession` has the rules.
    number: int = 0
    """Given by the journal, in order of arrival. The clock can't be trusted for that."""
    arrival: int = 0
    """The number of the job that brought these images. Redos and late images inherit it."""
    lineage: str = ""
    """The id of the first job, which its redos and the jobs for its late images share."""
    supersedes: str | None = None
    superseded_by: str | None = None
    withdrawn: bool = False
    """Its images were sent again as another patient's."""
    former_patients: tuple[Patient, ...] = ()
    """Those whom its study was corrected from."""

    # The outcome.
    received_at: float = Field(default_factory=lambda: time())
    ended_at: float | None = None
    kept_since: float | None = None
    """Its end by the gateway's steady clock."""
    model: str | None = None
    error: str | None = None
    """A job that has one from the start was refused before its scan could be copied."""
    reason: str = ""
    slabs_by: dict[str, int] = {}
    finding: Finding | None = None

    # Delivery.
    copied: bool = False
    """To the results folder."""
    offered: bool = False
    """The PACS may hold some of its objects."""
    sent: tuple[str, ...] = ()
    """The files that the PACS has taken."""
    delivered: bool = False
    delivery_error: str | None = None
    hooks_due: tuple[str, ...] = ()
    """The webhooks that have yet to hear of its end."""

    def changed(self, **changes: object) -> Job:
        return self.model_copy(update=changes)

    @property
    def seconds(self) -> float | None:
        """From the complete scan to the job's end; 0 if the clock was set back past its start."""
        return None if self.ended_at is None else max(0, round(self.ended_at - self.received_at, 2))

    def waited_s(self) -> float:
        return max(0, time() - self.received_at)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def place(self) -> float:
        """Stored with the job, for the worklist's index. Higher comes first."""
        if self.superseded_by or self.state == "cancelled":
            return SET_ASIDE
        if self.state != "done":
            return UNANSWERED if self.state in ENDED else PENDING
        return (
            UNGRADED
            if not self.finding or self.finding.ct_grade is None
            else self.finding.worse_percent
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def words(self) -> str:
        """What a search looks in. SQLite itself folds the case of ASCII only."""
        return (
            f"{self.name} {person(self.patient.patient_name)} {self.patient.patient_id}".casefold()
        )


def described(
    job: Job, identity: Identity, series_uids: Iterable[str] = (), slices: int = 0
) -> Job:
    """The job, with whose scan it has and which images."""
    uids = {identity.series_uid, *series_uids} - {""}
    images = Images(
        chosen_series=digest(identity.series_uid),
        series=sorted(map(digest, uids))[:MOST_SERIES],
        slices=slices,
    )
    study = digest(identity.study_uid) if identity.study_uid else job.study
    return job.changed(
        patient=Patient.model_validate(identity.model_dump()), study=study, images=images
    )


def digest(value: str) -> str:
    return hashlib.sha256(value.encode()).hexdigest()
