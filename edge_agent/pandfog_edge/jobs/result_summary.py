"""The summary of a result that the worklist shows."""

import hashlib
from typing import Self

from pydantic import BaseModel

from pandfog.results.report import Report
from pandfog.results.wording import iso_date, person


class Finding(BaseModel, frozen=True):
    """A result's patient and main figures, kept in the journal so that listing reads no report."""

    patient: str | None
    """A hash of the patient id, its issuer and the birth date, or None if there is no id.

    It is not used to match a patient's scans; `Journal.trend` does that.
    """
    patient_name: str
    patient_id: str
    study_date: str
    study_time: str
    ct_grade: int | None
    withheld: str | None
    right_percent: float | None
    left_percent: float | None
    total_percent: float | None
    needs_review: bool = False

    @classmethod
    def of(cls, report: Report) -> Self:
        """Extract the summary from a report."""
        who, lungs = report.source.identity, report.lungs
        key = hashlib.sha256(
            repr((who.patient_id, who.issuer, who.birth_date)).encode()
        ).hexdigest()
        return cls(
            patient=key if who.patient_id else None,
            patient_name=person(who.patient_name),
            patient_id=who.patient_id,
            study_date=iso_date(who.study_date),
            study_time=who.study_time,
            ct_grade=report.severity.ct_grade,
            withheld=report.severity.withheld,
            right_percent=lungs.right.involved_percent,
            left_percent=lungs.left.involved_percent,
            total_percent=lungs.total.involved_percent,
            needs_review=bool(report.doubts),
        )

    @property
    def worse_percent(self) -> float:
        """The involved percentage of the more affected lung."""
        return max(self.right_percent or 0, self.left_percent or 0)
