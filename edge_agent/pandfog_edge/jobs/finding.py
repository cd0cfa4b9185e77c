"""What a worklist shows of a result. It is kept in the journal, so that listing reads no report."""

import hashlib
from typing import Self

from pydantic import BaseModel

from pandfog.results.report import Report
from pandfog.results.wording import iso_date, person


class Finding(BaseModel, frozen=True):
    patient: str | None
    """A hash of the id, its issuer and the birth date; None without an id. It does not join scans: `trend` does."""
    patient_name: str
    patient_id: str
    study_date: str
    study_time: str
    ct_grade: int | None
    withheld: str | None
    right_percent: float | None
    left_percent: float | None
    total_percent: float | None

    @classmethod
    def of(cls, report: Report) -> Self:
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
        )

    @property
    def worse_percent(self) -> float:
        return max(self.right_percent or 0, self.left_percent or 0)
