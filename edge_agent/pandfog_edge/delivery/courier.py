"""Ended jobs go to the results folder and the PACS, again and again until taken."""

from pandfog.errors import FogError, explained
from pandfog.results import folder as files
from pandfog.storage.ownership import write_output
from pandfog_edge.jobs.data_folder import SUPERSEDED, DataFolder, is_delivered_file
from pandfog_edge.jobs.job import ENDED, Job
from pandfog_edge.loops import Retries
from pandfog_edge.telemetry import UNDELIVERED, log, log_error

LONGEST_PAUSE_S = 300.0


class Courier:
    """No job waits for another, and neither the results folder nor the PACS waits for the other."""

    def __init__(self, data: DataFolder) -> None:
        self._data, self._journal = data, data.journal
        self._retries = Retries(LONGEST_PAUSE_S)

    def deliver(self) -> None:
        waiting = self._journal.undelivered(*ENDED)
        UNDELIVERED.set(len(waiting))
        for listed in waiting:
            with self._data.delivering:
                if (job := self._journal.get(listed.id)) and self._retries.is_due(_retry_key(job)):
                    self._deliver(job)

    def _deliver(self, job: Job) -> None:
        problems = []
        for step in (self._copy, self._send):
            try:
                step(job)
            except Exception as error:
                log_error("delivery failed", error, job=job.id)
                problems.append(str(explained(error)))
        if problems:
            self._retries.postpone(_retry_key(job))
            self._journal.note(job.id, delivery_error=" ".join(problems))
        else:
            self._retries.forget(_retry_key(job))
            self._journal.mark_delivered(job)
            log("delivered", job=job.id)

    def _copy(self, job: Job) -> None:
        """A result that was withdrawn in time never appears. One that was replaced is marked before it does."""
        folder = self._data.delivered_copy(job)
        to_copy = not job.copied and not job.withdrawn
        if to_copy:
            self._data.make_results_folder()
        if job.superseded_by and (to_copy or folder.is_dir()):
            successor = self._journal.get(job.superseded_by)
            lines = [
                f"See {self._data.delivered_copy(successor).name}"
                if successor
                else "See the later result"
            ]
            lines += [
                "Withdrawn: these images were sent again as another patient's."
            ] * job.withdrawn
            write_output(folder / SUPERSEDED, "\n".join([*lines, ""]).encode(), is_delivered_file)
        if to_copy:
            files.copy_result(self._data.result(job.id), folder)
            self._journal.note(job.id, copied=True)

    def _send(self, job: Job) -> None:
        """Only what the PACS has not taken yet, and nothing of a result that has been replaced."""
        if not (pacs := self._data.settings.pacs):
            return
        from pandfog.results.dicom.withdrawal import NOTICE, REJECTION_NOTE, write_withdrawal
        from pandfog_edge.delivery.pacs import store

        result = self._data.result(job.id)
        if job.withdrawn and job.offered:
            wanted = write_withdrawal(result, self._data.job(job.id) / "withdrawal")
        else:
            wanted = (
                [] if self._is_outranked(job) else [result / f"{name}.dcm" for name in pacs.send]
            )
        if not (due := [file for file in wanted if file.exists() and file.name not in job.sent]):
            return
        sent, refused = list(job.sent), {}
        for file, refusal in store(
            pacs, due, on_association=lambda: self._journal.note(job.id, offered=True)
        ):
            if refusal:
                refused[file.name] = refusal
            else:
                sent.append(file.name)
                self._journal.note(job.id, sent=tuple(sent))
        # A PACS may lack either class. One of the two tells it.
        if job.withdrawn and {NOTICE, REJECTION_NOTE} & set(sent):
            refused = {
                name: refusal for name, refusal in refused.items() if not refusal.unsupported
            }
        if refused:
            classes = ", ".join(refusal.sop_class for refusal in refused.values())
            raise FogError(
                f"The PACS did not take: {classes}",
                "Let it accept them, or narrow gateway.pacs.send.",
            )

    def _is_outranked(self, job: Job) -> bool:
        """A cancelled redo must not put "Not analysed" over a result that still stands."""
        earlier = self._journal.predecessors(job) if job.state == "cancelled" else []
        return bool(job.superseded_by) or any(
            o.state == "done" and not o.withdrawn for o in earlier
        )


def _retry_key(job: Job) -> str:
    """News of a job does not wait out the pause that its earlier delivery earned."""
    return f"{job.id} {job.superseded_by}"
