"""Which jobs the worklist shows, and in what order."""

import unicodedata
from typing import Literal

from pydantic import BaseModel, Field

from pandfog.results.review import ReviewState

UNACCENTED = str.maketrans("øłđıħ^,", "oldih  ")
"""Letters whose strokes Unicode does not count as accents, and what divides a name's parts."""
ORDERS = {
    "priority": "json_extract(job, '$.place')",
    "received": "number",
    "name": "lower(json_extract(job, '$.patient.patient_name') || json_extract(job, '$.name'))",
    "study_date": "json_extract(job, '$.finding.study_date')",
    "right": "json_extract(job, '$.finding.right_percent')",
    "left": "json_extract(job, '$.finding.left_percent')",
}


class Search(BaseModel):
    """A filter, an order and a page of the worklist."""

    text: str = Field(
        "", max_length=100, description="Words of a patient's name or id, or of a scan's name"
    )
    ended: bool = Field(False, description="Leave out the jobs under way")
    grade: Literal[0, 1, 2, 3, 4, "none"] | None = None
    review: ReviewState | None = None
    order: Literal["priority", "received", "name", "study_date", "right", "left"] = "priority"
    descending: bool = True
    offset: int = Field(0, ge=0, le=10**9)
    limit: int = Field(50, ge=1, le=500)

    def condition(self) -> tuple[str, list[object]]:
        """The SQL condition on the journal's rows, with its values."""
        wanted: list[tuple[str, object]] = [
            ("instr(json_extract(job, '$.words'), ?)", word)
            for word in searchable(self.text).split()
        ]
        if self.ended:
            wanted += [("state != ?", state) for state in ("receiving", "received", "computing")]
        if self.grade is not None:
            grade = None if self.grade == "none" else self.grade
            wanted.append(("json_extract(job, '$.finding.ct_grade') IS ?", grade))
        if self.review:
            current = "state = 'done' AND json_extract(job, '$.superseded_by') IS NULL"
            wanted.append((f"{current} AND json_extract(job, '$.review.state') = ?", self.review))
        return " AND ".join(["1", *(sql for sql, _ in wanted)]), [value for _, value in wanted]

    def ordering(self) -> str:
        """The SQL order. Among equals, the latest job comes first."""
        return (
            f"{ORDERS[self.order]} {'DESC' if self.descending else 'ASC NULLS LAST'}, number DESC"
        )


def searchable(text: str) -> str:
    """Return text as it is searched: without case, accents, or the marks that divide a name."""
    letters = unicodedata.normalize("NFKD", text.encode(errors="replace").decode().casefold())
    return "".join(c for c in letters if not unicodedata.combining(c)).translate(UNACCENTED)
