"""Converts the jobs of a version 2 journal, from release 0.1.0, to the current format."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pandfog.image.source import Source
from pandfog.scans.dicom import study_of
from pandfog_edge.jobs.job import Job, described


def from_version_2(rows: Sequence[dict[str, Any]], folders: Path) -> Iterator[Job]:
    """Yield a job for each of `rows`, which must be in order of arrival.

    Version 2 kept fewer patient details, so they are read from each job's folder in `folders`.
    """
    lineages: dict[str, str] = {}
    for number, row in enumerate(rows, 1):
        lineages[row["id"]] = lineages.get(row["supersedes"], row["id"])
        job = Job.model_validate(
            row
            | {
                "number": number,
                "arrival": number,
                "lineage": lineages[row["id"]],
                "patient": {},
                "kept_since": row["ended_at"],
                "offered": row["copied"],
                # A computing job is stored again, because its source description lacks fields that
                # results now need. The labels of its finished slabs are kept.
                "state": "received" if row["state"] == "computing" else row["state"],
            }
        )
        yield _with_patient(job, folders / job.id)


def _with_patient(job: Job, folder: Path) -> Job:
    """Fill in the patient from the job's stored source description, or else from its scan."""
    with suppress(OSError, ValueError):
        source = Source.model_validate_json((folder / "source.json").read_bytes())
        return described(job, source.identity, slices=len(source.references))
    identity = study_of(folder / job.input)
    return described(job, identity) if identity else job
