"""The gateway's jobs, in SQLite. A scan is acknowledged only once its job is in here."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from time import time
from typing import Literal

from pydantic import BaseModel, Field, computed_field

from pandfog.errors import StoreError
from pandfog.results.report import read_report
from pandfog_edge.database import Database
from pandfog_edge.finding import Finding

FORMAT_VERSION = 2
SCHEMA = """
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, state TEXT NOT NULL, delivered INTEGER NOT NULL, study TEXT, job TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS jobs_by_state ON jobs (delivered, state);
CREATE INDEX IF NOT EXISTS jobs_by_study ON jobs (study);
CREATE TABLE IF NOT EXISTS watched (entry TEXT PRIMARY KEY, fingerprint TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS jobs_by_place ON jobs (json_extract(job, '$.place'));
CREATE INDEX IF NOT EXISTS jobs_by_patient ON jobs (json_extract(job, '$.finding.patient'));
CREATE INDEX IF NOT EXISTS jobs_by_hooks ON jobs (json_array_length(job, '$.hooks_due'));
"""

State = Literal["receiving", "received", "computing", "done", "refused", "failed", "cancelled"]
ENDED: tuple[State, ...] = ("done", "refused", "failed", "cancelled")
NO_RESULT: tuple[State, ...] = ENDED[1:]
UNANSWERED, UNGRADED, PENDING, SET_ASIDE = 400.0, 300.0, -1.0, -2.0
"""Places in the worklist. A graded scan's is its worse lung's percentage."""


class Job(BaseModel, frozen=True):
    id: str = Field(default_factory=lambda: token_hex(16))
    token: str = Field(default_factory=lambda: token_hex(16))
    state: State = "received"
    name: str
    """What the sender called the scan. It may name the patient."""
    input: str = "input"
    """The file or folder, in the job's folder, that holds the scan as it came."""
    fingerprint: str = ""
    """Of the sender's own copy."""
    urgent: bool = False
    series: str | None = None
    received_at: float = Field(default_factory=time)
    ended_at: float | None = None
    attempts: int = 0
    model: str | None = None
    study: str | None = None
    """A hash of the study's UID, which joins a redo to its first job."""
    chosen_series: str | None = None
    """Likewise."""
    patient: str = ""
    """Name and id, once the scan has been read."""
    slices: int = 0
    supersedes: str | None = None
    error: str | None = None
    reason: str = ""
    slabs_by: dict[str, int] = {}
    copied: bool = False
    delivered: bool = False
    delivery_error: str | None = None
    cancelled: bool = False
    """Asked for; the state follows."""
    superseded_by: str | None = None
    finding: Finding | None = None
    hooks_due: tuple[str, ...] = ()
    """The webhooks that have yet to hear of its end."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def place(self) -> float:
        """Stored with the job, for the worklist's index. Higher comes first."""
        if self.superseded_by or self.state == "cancelled":
            return SET_ASIDE
        if self.state != "done":
            return UNANSWERED if self.state in ENDED else PENDING
        return UNGRADED if not self.finding or self.finding.ct_grade is None else self.finding.worse_percent

    @computed_field  # type: ignore[prop-decorator]
    @property
    def words(self) -> str:
        """What a search looks in. SQLite itself folds the case of ASCII only."""
        return f"{self.name} {self.patient}".casefold()


class Journal(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, SCHEMA, FORMAT_VERSION)
        if self.run("PRAGMA user_version") == [(1,)]:
            self._add_the_worklist(path.parent)

    def _add_the_worklist(self, folder: Path) -> None:
        """Version 1 had no findings, places or their indexes."""
        with self.transaction():
            for job in self._jobs(""):
                with suppress(StoreError):  # it has no report
                    job = job.model_copy(
                        update={"finding": Finding.of(read_report(folder / "jobs" / job.id / "result"))}
                    )
                self._store(job)
            for statement in (*SCHEMA.split(";"), f"PRAGMA user_version = {FORMAT_VERSION}"):
                self.run(statement)

    def add(self, job: Job) -> None:
        self.run(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?)",
            job.id,
            job.state,
            job.delivered,
            job.study,
            job.model_dump_json(),
        )

    def update(self, job_id: str, **changes: object) -> Job:
        """A job that ends takes the place of those that it supersedes. One with no result hides no result."""
        with self.transaction():
            self._store(job := self._jobs("WHERE id = ?", job_id)[0].model_copy(update=changes))
            for earlier in self.predecessors(job) if changes.get("state") in ENDED else ():
                if not earlier.superseded_by and (job.state == "done" or earlier.state in NO_RESULT):
                    self._store(earlier.model_copy(update={"superseded_by": job.id}))
        return job

    def remove(self, job: Job, *, restore: bool) -> list[Job]:
        """With `restore`, the jobs whose place it took have it again. Returns those."""
        with self.transaction():
            replaced = [earlier for earlier in self.predecessors(job) if restore and earlier.superseded_by == job.id]
            for earlier in replaced:
                self._store(earlier.model_copy(update={"superseded_by": job.superseded_by}))
            self.run("DELETE FROM jobs WHERE id = ?", job.id)
        return [] if job.superseded_by else replaced

    def predecessors(self, job: Job) -> Iterator[Job]:
        """The latest first."""
        while job.supersedes and (earlier := self.get(job.supersedes)):
            yield (job := earlier)

    def _store(self, job: Job) -> None:
        row = job.state, job.delivered, job.study, job.model_dump_json(), job.id
        self.run("UPDATE jobs SET state = ?, delivered = ?, study = ?, job = ? WHERE id = ?", *row)

    def get(self, job_id: str) -> Job | None:
        return next(iter(self._jobs("WHERE id = ?", job_id)), None)

    def undelivered(self, *states: State, but: Iterable[str] = (), limit: int = -1) -> list[Job]:
        """The urgent first, then the oldest."""
        among = "IN (SELECT value FROM json_each(?))"
        order = "ORDER BY json_extract(job, '$.urgent') DESC, rowid LIMIT ?"
        clause = f"WHERE delivered = 0 AND state {among} AND id NOT {among} {order}"
        return self._jobs(clause, json.dumps(states), json.dumps(list(but)), limit)

    def delivered_before(self, moment: float) -> list[Job]:
        return self._jobs("WHERE delivered = 1 AND json_extract(job, '$.ended_at') < ?", moment)

    def of_study(self, study: str) -> list[Job]:
        return self._jobs("WHERE study = ? ORDER BY rowid", study)

    def recent(self, count: int) -> list[Job]:
        """All that need attention, and the latest others."""
        latest = "SELECT rowid FROM jobs ORDER BY rowid DESC LIMIT ?"
        return self._jobs(f"WHERE delivered = 0 OR state = 'failed' OR rowid IN ({latest}) ORDER BY rowid", count)

    def worklist(self, text: str, offset: int, limit: int, *, ended: bool = False) -> tuple[list[Job], int]:
        """A page of the jobs whose scan or patient has `text` in a name or id, and how many such jobs there are."""
        where, values = ("WHERE instr(json_extract(job, '$.words'), ?)", [text.casefold()]) if text else ("WHERE 1", [])
        where += f" AND state IN {ENDED}" if ended else ""
        order = "ORDER BY json_extract(job, '$.place') DESC, rowid DESC LIMIT ? OFFSET ?"
        return self._jobs(f"{where} {order}", *values, limit, offset), self.run(
            f"SELECT count(*) FROM jobs {where}", *values
        )[0][0]

    def of_patient(self, patient: str) -> list[Job]:
        return self._jobs("WHERE json_extract(job, '$.finding.patient') = ? ORDER BY rowid", patient)

    def with_hooks_due(self) -> list[Job]:
        return self._jobs("WHERE json_array_length(job, '$.hooks_due') > 0")

    def watched(self) -> dict[str, str]:
        """The fingerprint with which each entry of the watched folder was last taken."""
        return dict(self.run("SELECT entry, fingerprint FROM watched"))

    def set_watched(self, entry: str, fingerprint: str) -> None:
        self.run("INSERT OR REPLACE INTO watched VALUES (?, ?)", entry, fingerprint)

    def _jobs(self, clause: str, *values: object) -> list[Job]:
        return [Job.model_validate_json(row[0]) for row in self.run(f"SELECT job FROM jobs {clause}", *values)]
