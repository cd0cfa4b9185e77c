"""Jobs are removed after `gateway.keep_days`, once nothing is owed for them."""

from contextlib import suppress

from pandfog.errors import JobStateError
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.jobs.job import Job

DAY_S = 86400


def remove_old(data: DataFolder) -> None:
    """A failed job's scan stays until another job answers for it, as it may be the only copy."""
    hooks = {hook.url for hook in data.settings.webhooks}
    old = data.journal.kept_longer_than(data.settings.keep_days * DAY_S)
    old_ids = {job.id for job in old}

    def may_go(job: Job) -> bool:
        answered = job.state != "failed" or bool(job.superseded_by)
        return job.id in old_ids and job.delivered and answered and hooks.isdisjoint(job.hooks_due)

    for job in filter(may_go, old):
        with suppress(JobStateError):  # it is being redone, or went with the job that replaced it
            data.remove(job.id, may_go, keep_copies=True)
    data.sweep()
    data.journal.save_clock()
