"""How much readers change each model's results, month by month."""

from collections.abc import Iterable
from itertools import groupby
from statistics import fmean

from pydantic import BaseModel

from pandfog_edge.jobs.job import Job


class ModelMonth(BaseModel, frozen=True):
    """The results of one model on which readers last decided in one month."""

    model: str
    month: str
    unchanged: int
    """Approved as the model made them."""
    corrected: int
    """Approved after a correction."""
    rejected: int
    mean_change_points: float | None
    """Over the approved ones, how far the involved percent of both lungs moved, up or down."""
    largest_change_points: float | None


def by_model_and_month(jobs: Iterable[Job]) -> list[ModelMonth]:
    """Summarise the jobs that have a decision, the latest month first."""

    def key(job: Job) -> tuple[str, str]:
        return f"{job.review.at:%Y-%m}", job.model or ""

    decided, rows = sorted((job for job in jobs if job.review.at), key=key, reverse=True), []
    for (month, model), group in groupby(decided, key):
        reviewed = list(group)
        approved = [job for job in reviewed if job.review.state == "approved"]
        corrected = sum(bool(job.review.corrected_by) for job in approved)
        changes = [
            abs(after - job.automatic_percent)
            for job in approved
            if job.finding and (after := job.finding.total_percent) is not None
            if job.automatic_percent is not None
        ]
        rows.append(
            ModelMonth(
                model=model,
                month=month,
                unchanged=len(approved) - corrected,
                corrected=corrected,
                rejected=len(reviewed) - len(approved),
                mean_change_points=round(fmean(changes), 2) if changes else None,
                largest_change_points=round(max(changes), 2) if changes else None,
            )
        )
    return rows
