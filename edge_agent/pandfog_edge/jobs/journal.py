"""The gateway's jobs, in SQLite, and their life cycle. A scan is acknowledged only once its job is in here.

Each method that changes a job is one transaction, and raises `JobStateError` if the job's state does not allow it.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from time import time
from typing import TypedDict, Unpack

from pandfog.errors import JobStateError, StoreError
from pandfog.image.patient import count_patients
from pandfog.image.source import Identity
from pandfog_edge.clock import SteadyClock
from pandfog_edge.database import Database
from pandfog_edge.jobs import succession
from pandfog_edge.jobs.finding import Finding
from pandfog_edge.jobs.job import ENDED, MOST_SERIES, UNFINISHED, Job, State, described
from pandfog_edge.jobs.journal_upgrade import from_version_2

FORMAT_VERSION = 3
SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, state TEXT NOT NULL, delivered INTEGER NOT NULL,
    study TEXT, lineage TEXT NOT NULL, job TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS by_state ON jobs (delivered, state);
CREATE INDEX IF NOT EXISTS by_study ON jobs (study);
CREATE INDEX IF NOT EXISTS by_lineage ON jobs (lineage);
CREATE INDEX IF NOT EXISTS by_place ON jobs (json_extract(job, '$.place'));
CREATE INDEX IF NOT EXISTS by_patient ON jobs (json_extract(job, '$.patient.patient_id'));
CREATE INDEX IF NOT EXISTS by_hooks ON jobs (json_array_length(job, '$.hooks_due'));
CREATE TABLE IF NOT EXISTS watched (entry TEXT PRIMARY KEY, fingerprint TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS clock (one INTEGER PRIMARY KEY, reading REAL NOT NULL);
"""

TRANSITIONS: dict[State | None, tuple[State, ...]] = {
    None: ("receiving", "received"),
    "receiving": ("received",),
    "received": ("computing", "refused", "failed", "cancelled"),
    "computing": ("received", *ENDED),  # it goes back if its store is damaged
}
"""Where a job may go from each state. None is a new job, and one that has ended goes nowhere."""


class Notes(TypedDict, total=False):
    """What may be written down at any time, since no transition depends on it."""

    attempts: int
    copied: bool
    offered: bool
    sent: tuple[str, ...]
    delivery_error: str | None
    hooks_due: tuple[str, ...]


class Outcome(TypedDict, total=False):
    finding: Finding
    error: str
    reason: str
    slabs_by: dict[str, int]
    hooks_due: tuple[str, ...]


class Journal(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, SCHEMA, FORMAT_VERSION)
        if self.version() == 2:
            self._upgrade(path.parent / "jobs")
        elif self.version() < 2:
            raise StoreError(f"{path} is older than any release", "Start release 0.1.0 on it once.")
        self.clock = SteadyClock(self.run("SELECT coalesce(max(reading), 0) FROM clock")[0][0])

    def _upgrade(self, folders: Path) -> None:
        with self.transaction():
            if self.version() == 2:  # else another process has just done it
                rows = [
                    json.loads(row) for (row,) in self.run("SELECT job FROM jobs ORDER BY rowid")
                ]
                for statement in (
                    "DROP TABLE jobs",
                    *SCHEMA.split(";"),
                    f"PRAGMA user_version = {FORMAT_VERSION}",
                ):
                    self.run(statement)
                for job in from_version_2(rows, folders):
                    self._store(job)

    # The life cycle.

    def add(self, job: Job) -> Job:
        """A new scan; or late images, if `job.supersedes` names the job that has the earlier ones."""
        _require_transition(None, job.state)
        with self.transaction():
            number = self.run("SELECT coalesce(max(number), 0) + 1 FROM jobs")[0][0]
            job = job.changed(number=number, arrival=number, lineage=job.id)
            if job.supersedes:
                earlier = self._require(job.supersedes)
                job = job.changed(arrival=earlier.arrival, lineage=earlier.lineage)
            return self._store(job)

    def add_redo(self, earlier_id: str, job: Job) -> Job:
        with self.transaction():
            earlier = self.require_redoable(earlier_id)
            return self.add(job.changed(supersedes=earlier.id))

    def require_redoable(self, job_id: str) -> Job:
        job = self._require_idle(job_id)
        if job.superseded_by:
            raise JobStateError("A later job has replaced this one", "Redo the later one.")
        return job

    def close_study(self, job_id: str) -> Job:
        """Its last image has come."""
        return self._move(job_id, "received", since="receiving", received_at=time())

    def describe(
        self, job_id: str, identity: Identity, series_uids: Iterable[str] = (), slices: int = 0
    ) -> Job:
        """Its scan has been read. If that corrects the patient of earlier jobs, they are withdrawn."""
        with self.transaction():
            job = described(self._require(job_id, UNFINISHED), identity, series_uids, slices)
            return self._store(*succession.after_reading(job, self._related(job)))

    def start_computing(self, job_id: str, model: str) -> Job:
        return self._move(job_id, "computing", model=model)

    def store_again(self, job_id: str) -> Job:
        return self._move(job_id, "received", since="computing")

    def cancel(self, job_id: str) -> Job:
        """Once this has returned, the job will end as cancelled."""
        with self.transaction():
            return self._store(self._require(job_id, UNFINISHED).changed(cancelled=True))

    def end(self, job_id: str, state: State, **outcome: Unpack[Outcome]) -> Job:
        """The job takes the place of those that it supersedes."""
        with self.transaction():
            job = self._require(job_id)
            if state not in ENDED or job.cancelled != (state == "cancelled"):
                raise JobStateError(
                    f"The job can't end as {state}",
                    "Only a job that was cancelled ends as cancelled.",
                )
            supersedes = None if job.cancelled and not self.withdrawn_by(job) else job.supersedes
            job = self._move(
                job_id,
                state,
                ended_at=time(),
                kept_since=self.save_clock(),
                supersedes=supersedes,
                **outcome,
            )
            self._store(job, *succession.after_ending(job, self._related(job)))
            return self._require(job_id)

    def merge(self, job_id: str, into_id: str) -> None:
        """Forget a job that would only repeat an earlier one's answer. That job has been given its images."""
        with self.transaction():
            job, earlier = self._require(job_id, ("received",)), self._require(into_id)
            if not succession.may_merge(job, earlier) or self.withdrawn_by(job):
                raise JobStateError("The job is no repeat", "Measure it.")
            for later in self._related(job):
                if later.supersedes == job.id:
                    self._store(later.changed(supersedes=earlier.id))
            if job.images and earlier.images:
                series = sorted({*earlier.images.series, *job.images.series})[:MOST_SERIES]
                images = earlier.images.model_copy(update={"series": tuple(series)})
                self._store(earlier.changed(images=images))
            self._delete([job])

    def note(self, job_id: str, **notes: Unpack[Notes]) -> Job:
        with self.transaction():
            return self._store(self._require(job_id).changed(**notes))

    def mark_delivered(self, job: Job) -> None:
        """`job` is as the courier found it. If it has been superseded or withdrawn since, there is more to tell."""
        with self.transaction():
            now = self._require(job.id, ENDED)
            if (now.superseded_by, now.withdrawn) == (job.superseded_by, job.withdrawn):
                self._store(now.changed(delivered=True, delivery_error=None))

    def remove(self, job_id: str, may_go: Callable[[Job], bool] = lambda job: True) -> list[Job]:
        """Forget a job and all that it has replaced, so that none of those comes back. Returns them.

        Nothing is removed, and none returned, unless each `may_go`.
        """
        with self.transaction():
            job = self._require_idle(job_id)
            jobs = succession.removed_with(job, self._related(job))
            if not all(map(may_go, jobs)):
                return []
            if any(other.state not in ENDED for other in jobs):
                raise JobStateError(
                    "An earlier job for this scan is still under way", "Wait for its end."
                )
            if any(other.withdrawn and other.offered and not other.delivered for other in jobs):
                raise JobStateError(
                    "The PACS has yet to be told that a result of this scan was withdrawn",
                    "Check gateway.pacs.",
                )
            self._delete(jobs)
        return jobs

    def save_clock(self) -> float:
        """So that after a restart, timers go on from here whatever the system's clock says."""
        reading = self.clock()
        self.run("INSERT OR REPLACE INTO clock VALUES (1, ?)", reading)
        return reading

    def _move(
        self, job_id: str, state: State, *, since: State | None = None, **changes: object
    ) -> Job:
        with self.transaction():
            job = self._require(job_id, (since,) if since else UNFINISHED)
            _require_transition(job.state, state)
            return self._store(job.changed(state=state, **changes))

    def _require(self, job_id: str, states: tuple[State, ...] = (*UNFINISHED, *ENDED)) -> Job:
        if not (job := self.get(job_id)):
            raise JobStateError("The job has been deleted", "Send the scan again.")
        if job.state not in states:
            cause = (
                "The job has already ended" if job.state in ENDED else "The job is still under way"
            )
            raise JobStateError(
                cause, "See its result." if job.state in ENDED else "Cancel it, or wait."
            )
        return job

    def _require_idle(self, job_id: str) -> Job:
        """It has ended, and so has every later job of its lineage."""
        job = self._require(job_id, ENDED)
        for other in self._related(job):
            if (
                other.lineage == job.lineage
                and other.number > job.number
                and other.state not in ENDED
            ):
                raise JobStateError("A later job for this scan is under way", "Cancel it, or wait.")
        return job

    def _store(self, *jobs: Job) -> Job:
        """Returns the first."""
        for job in jobs:
            row = (
                job.number,
                job.id,
                job.state,
                job.delivered,
                job.study,
                job.lineage,
                job.model_dump_json(),
            )
            self.run("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
        return jobs[0]

    def _delete(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.run("DELETE FROM jobs WHERE number = ?", job.number)

    # Queries.

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def undelivered(self, *states: State, but: Iterable[str] = (), limit: int = -1) -> list[Job]:
        """The urgent first, then the oldest."""
        among = "IN (SELECT value FROM json_each(?))"
        order = "ORDER BY json_extract(job, '$.urgent') DESC, number LIMIT ?"
        clause = f"WHERE delivered = 0 AND state {among} AND id NOT {among} {order}"
        return self._jobs(clause, json.dumps(states), json.dumps(list(but)), limit)

    def kept_longer_than(self, seconds: float) -> list[Job]:
        return self._jobs(
            "WHERE json_extract(job, '$.kept_since') <= ? ORDER BY number", self.clock() - seconds
        )

    def of_study(self, study: str) -> list[Job]:
        return self._jobs("WHERE study = ? ORDER BY number", study)

    def predecessors(self, job: Job) -> list[Job]:
        return succession.predecessors(job, self._related(job))

    def withdrawn_by(self, job: Job) -> list[Job]:
        return [
            other
            for other in self._related(job)
            if other.withdrawn and other.superseded_by == job.id
        ]

    def recent(self, count: int) -> list[Job]:
        """All that need attention, and the latest others."""
        latest = "SELECT number FROM jobs ORDER BY number DESC LIMIT ?"
        failed = "state = 'failed' AND json_extract(job, '$.superseded_by') IS NULL"
        return self._jobs(
            f"WHERE delivered = 0 OR {failed} OR number IN ({latest}) ORDER BY number", count
        )

    def worklist(
        self, text: str, offset: int, limit: int, *, ended: bool = False
    ) -> tuple[list[Job], int]:
        """A page of the jobs whose scan or patient has `text` in a name or id, and how many such jobs there are."""
        where, values = (
            ("WHERE instr(json_extract(job, '$.words'), ?)", [text.casefold()])
            if text
            else ("WHERE 1", [])
        )
        where += f" AND state IN {ENDED}" if ended else ""
        order = "ORDER BY json_extract(job, '$.place') DESC, number DESC LIMIT ? OFFSET ?"
        total = self.run(f"SELECT count(*) FROM jobs {where}", *values)[0][0]
        return self._jobs(f"{where} {order}", *values, limit, offset), total

    def trend(self, job: Job) -> list[Job]:
        """The live results of this job's patient, in order of arrival.

        A scan with few details may fit two people who share a placeholder id. It is then joined with neither.
        """
        same_id = self._jobs(
            "WHERE json_extract(job, '$.patient.patient_id') = ? ORDER BY number",
            job.patient.patient_id,
        )
        live = [other for other in same_id if other.finding and not other.superseded_by]
        everyone = {other.patient for other in live}
        joined = {
            patient
            for patient in everyone
            if patient.is_same_as(job.patient)
            and count_patients(filter(patient.is_same_as, everyone)) == 1
        }
        if count_patients(filter(job.patient.is_same_as, everyone)) > 1:
            joined = set()
        return [other for other in live if other.patient in joined or other.id == job.id]

    def with_hooks_due(self) -> list[Job]:
        return self._jobs("WHERE json_array_length(job, '$.hooks_due') > 0")

    def watched(self) -> dict[str, str]:
        """The fingerprint with which each entry of the watched folder was last taken."""
        return dict(self.run("SELECT entry, fingerprint FROM watched"))

    def set_watched(self, entry: str, fingerprint: str) -> None:
        self.run("INSERT OR REPLACE INTO watched VALUES (?, ?)", entry, fingerprint)

    def _related(self, job: Job) -> list[Job]:
        clause = "WHERE (study = ? OR lineage = ?) AND number != ? ORDER BY number"
        return self._jobs(clause, job.study, job.lineage, job.number)

    def _jobs(self, clause: str, *values: object) -> list[Job]:
        return [
            Job.model_validate_json(row[0])
            for row in self.run(f"SELECT job FROM jobs {clause}", *values)
        ]


def _require_transition(old: State | None, new: State) -> None:
    if new not in TRANSITIONS.get(old, ()):
        raise JobStateError(f"A job that is {old or 'new'} can't become {new}", "Please report it.")
