"""What the broker remembers of a site. It is only a schedule: the next offers and heartbeats rebuild all of it."""

from typing import Literal

from pydantic import BaseModel

from pandfog.fog.messages import Member


class Worker(BaseModel):
    boot: str
    megapixels_per_s: float
    unreachable: tuple[str, ...]
    present_until: float


class Assignment(BaseModel):
    performer: str
    """A worker's name, or `CLOUD`."""
    slabs: list[int]
    renewed_at: float
    reason: str
    invoked: list[int] = []


class Job(BaseModel):
    rank: float
    began_at: float
    reason: str = ""
    """The last that the gateway was told."""
    slab_megapixels: float
    slab_bytes: float
    assignments: list[Assignment] = []
    lapsed: dict[str, float] = {}
    """Those whose lease on this job ran out, and when. They come last for a while."""


class Gateway(BaseModel):
    boot: str
    seen_at: float
    jobs: dict[str, Job] = {}


class Schedule(BaseModel):
    format_version: Literal[1] = 1
    workers: dict[str, Worker] = {}
    gateways: dict[str, Gateway] = {}
    cloud_invoked_at: float | None = None

    def jobs(self) -> list[Job]:
        return [job for gateway in self.gateways.values() for job in gateway.jobs.values()]

    def backlogs_s(self, up_to_rank: float = float("inf")) -> dict[str, float]:
        """For each worker, the work that it will do before a job of this rank."""
        backlogs = dict.fromkeys(self.workers, 0.0)
        for job in self.jobs():
            for held in job.assignments if job.rank <= up_to_rank else ():
                if worker := self.workers.get(held.performer):
                    backlogs[held.performer] += (
                        len(held.slabs) * job.slab_megapixels / worker.megapixels_per_s
                    )
        return backlogs

    def members(self) -> tuple[Member, ...]:
        return tuple(
            Member(
                agent=name,
                megapixels_per_s=self.workers[name].megapixels_per_s,
                backlog_s=round(backlog_s, 2),
            )
            for name, backlog_s in sorted(self.backlogs_s().items())
        )

    def renew(self, performer: str, from_rank: float, now: float) -> None:
        """A performer takes its jobs by rank. So progress on one vouches for those behind it, not those ahead."""
        for job in self.jobs():
            for held in job.assignments:
                if held.performer == performer and job.rank >= from_rank:
                    held.renewed_at = now

    def release(self, worker: str) -> None:
        for job in self.jobs():
            job.assignments = [held for held in job.assignments if held.performer != worker]
