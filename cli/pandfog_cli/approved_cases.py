"""Exporting a gateway's approved results as a training manifest that names nobody."""

from pathlib import Path

import numpy as np

from pandfog.errors import SettingsError
from pandfog.image.segment_names import UNSTATED
from pandfog.image.segmentation import look_up
from pandfog.image.segments import EFFUSION, LESIONS, LUNGS
from pandfog.storage.ownership import require_writable, write_output
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.jobs.job import Job
from pandfog_edge.jobs.models import Models
from pandfog_edge.jobs.versions import ResultVersion
from pandfog_model.data.manifest import LabelledScan, write_manifest

MANIFEST = "manifest.csv"


def export_cases(data: DataFolder, out: Path, site: str) -> tuple[Path, list[Job]]:
    """Write each approved scan with its masks, and return the manifest and the jobs in it.

    The files hold voxels and spacing alone. Scans with one patient id get one number, so that a
    split by patient keeps them together. A result whose header is contradicted is left out, as it
    would teach the wrong sides or sizes.

    Raises:
        SettingsError: if there is no such result.
    """
    jobs = [
        job
        for job in data.journal.reviewed()
        if job.review.state == "approved" and job.finding
        if (job.finding.right_percent, job.finding.left_percent) != (None, None)
    ]
    if not jobs:
        raise SettingsError("The gateway has no approved result", "Approve some on its page.")
    require_writable(out)
    models, patients, records = Models(data.models), dict[str, int](), []
    for number, job in enumerate(jobs, 1):
        patient = patients.setdefault(job.patient.patient_id or job.lineage, len(patients) + 1)
        record = {"site": site, "patient": f"p{patient:04}", "split": "train"}
        scan = _labelled(ResultVersion(data, models, job, job.version))
        for column, content in scan.as_files().items():
            record[column] = f"case-{number:04}-{column}.nii.gz"
            write_output(out / record[column], content)
        records.append(record)
    write_manifest(out / MANIFEST, records)
    return out / MANIFEST, jobs


def _labelled(result: ResultVersion) -> LabelledScan:
    masks = result.masks
    labels = np.stack([masks.cut(0, z) for z in range(len(masks.planes))])
    # A bundle's further kinds of lesion are of unknown kind to the recipes.
    lesion = look_up(masks.values[LESIONS].clip(0, UNSTATED), labels)
    effusion = look_up(masks.values[EFFUSION], labels) if EFFUSION in masks.values else None
    return LabelledScan(result.volume, lesion, look_up(masks.values[LUNGS], labels), effusion)
