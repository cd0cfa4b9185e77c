"""The real journal, data folder, courier and retention, under any order of events.

Only the measuring is left out.
"""

import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pandfog.errors import JobStateError
from pandfog.fog.settings import AgentSettings
from pandfog.image.source import Identity
from pandfog_edge.delivery.courier import Courier
from pandfog_edge.ingest.intake import redo
from pandfog_edge.jobs.data_folder import SUPERSEDED, DataFolder
from pandfog_edge.jobs.job import ENDED, UNFINISHED, Job
from pandfog_edge.jobs.journal import Journal
from pandfog_edge.jobs.retention import remove_old

HOOK = "https://ris.example/hook"
picks = st.integers(0, 50)


class LifeCycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = TemporaryDirectory()
        gateway = {
            "keep_days": 0,
            "min_free_gb": 0,
            "webhooks": [{"url": HOOK, "secret": "s" * 24}],
        }
        self.settings = AgentSettings(name="box", data=Path(self.folder.name), gateway=gateway)
        self.data = DataFolder(self.settings)
        self.scans = {}
        """By job: the study that it has, and the patient that the images name."""
        self.cancelled, self.replaced, self.seen = set(), set(), {}
        self.no_flush = patch("os.fsync")
        self.no_flush.start()

    def teardown(self):
        self.no_flush.stop()
        self.data.journal.close()
        self.folder.cleanup()

    def jobs(self, *states):
        return [job for job in self.data.journal.recent(-1) if not states or job.state in states]

    def pick(self, number, *states):
        jobs = self.jobs(*states)
        return jobs[number % len(jobs)]

    @rule(
        study=st.sampled_from("1112"), patient=st.sampled_from("AAB"), image_by_image=st.booleans()
    )
    def receive(self, study, patient, image_by_image):
        job = Job(name=study, state="receiving" if image_by_image else "received")
        with self.data.adding(job) as folder:
            (folder / job.input).write_text(study)
        self.scans[job.id] = study, patient

    @precondition(lambda self: self.jobs(*UNFINISHED))
    @rule(
        number=picks,
        outcome=st.sampled_from(["done", "done", "done", "refused", "failed", "damaged"]),
    )
    def advance(self, number, outcome):
        """The gateway's next step with one job."""
        journal, job = self.data.journal, self.pick(number, *UNFINISHED)
        study, patient = self.scans[job.id]
        if job.state == "receiving":
            journal.close_study(job.id)
        elif job.state == "received":
            journal.describe(
                job.id, Identity(patient_id=patient, study_uid=study, series_uid=study), slices=9
            )
            journal.start_computing(job.id, "model")
        elif outcome == "damaged":
            journal.store_again(job.id)
        else:
            self.data.result(job.id).mkdir()
            (self.data.result(job.id) / "report.json").write_text(job.id)
            try:
                journal.end(job.id, outcome, hooks_due=(HOOK,))
            except JobStateError:
                journal.end(job.id, "cancelled", hooks_due=(HOOK,))

    @rule(outcome=st.sampled_from(["done", "done", "failed"]))
    def work_off_the_backlog(self, outcome):
        while self.jobs(*UNFINISHED):
            self.advance(0, outcome)

    @precondition(lambda self: self.jobs())
    @rule(number=picks)
    def cancel(self, number):
        with suppress(JobStateError):
            self.cancelled.add(self.data.journal.cancel(self.pick(number).id).id)

    @precondition(lambda self: self.jobs())
    @rule(number=picks)
    def redo_by_a_double_click(self, number):
        job, made = self.pick(number), []
        for _ in range(2):
            with suppress(JobStateError):
                made.append(redo(self.data, job.id, urgent=False, series=None).id)
        assert len(made) <= 1
        self.scans |= dict.fromkeys(made, self.scans[job.id])

    @precondition(lambda self: self.jobs())
    @rule(number=picks)
    def delete(self, number):
        job, live_before = self.pick(number), {job.id for job in self.live_results()}
        with suppress(JobStateError):
            removed = self.data.remove(job.id, keep_copies=False)
            assert not self.data.journal.get(job.id)
            assert not [other for other in removed if self.data.delivered_copy(other).exists()]
        assert {job.id for job in self.live_results()} >= live_before - {job.id}

    @rule(results_folder=st.sampled_from(["works", "works", "is broken"]))
    def deliver(self, results_folder):
        with patch.object(
            shutil, "copyfile", shutil.copyfile if results_folder == "works" else None
        ):
            Courier(self.data).deliver()
        if results_folder == "works":
            for job in self.jobs(*ENDED):
                copy = self.data.delivered_copy(job)
                assert job.delivered
                assert (copy / "report.json").exists() or job.withdrawn
                assert (copy / SUPERSEDED).exists() == (copy.exists() and bool(job.superseded_by))

    @precondition(lambda self: self.jobs(*ENDED))
    @rule(number=picks)
    def call_webhook(self, number):
        self.data.journal.note(self.pick(number, *ENDED).id, hooks_due=())

    @rule()
    def retain(self):
        before = self.jobs()
        remove_old(self.data)
        for job in (job for job in before if not self.data.journal.get(job.id)):
            assert (job.delivered, job.hooks_due) == (True, ())
            assert job.state != "failed" or job.superseded_by

    @rule()
    def restart(self):
        before = self.jobs()
        self.data.journal.close()
        self.data = DataFolder(self.settings)
        assert self.jobs() == before

    def live_results(self):
        return [job for job in self.jobs("done") if not job.superseded_by]

    @invariant()
    def a_scan_has_one_live_result_at_most(self):
        assert set(Counter(self.scans[job.id][0] for job in self.live_results()).values()) <= {1}

    @invariant()
    def a_live_result_has_the_patient_whose_images_came_last(self):
        for job in self.live_results():
            read = [other for other in self.jobs() if other.study == job.study and other.images]
            assert job.patient == max(read, key=lambda other: other.arrival).patient

    @invariant()
    def the_disk_holds_exactly_the_journals_scans(self):
        assert {path.parent.name for path in self.data.jobs.glob("*/input")} == {
            job.id for job in self.jobs()
        }

    @invariant()
    def a_replaced_job_never_comes_back_and_is_never_stranded(self):
        for job in self.jobs():
            assert (
                self.data.journal.get(job.superseded_by)
                if job.superseded_by
                else job.id not in self.replaced
            )
            self.replaced |= {job.id} if job.superseded_by else set()

    @invariant()
    def a_job_ends_once_and_as_cancelled_exactly_if_that_was_accepted(self):
        for job in self.jobs(*ENDED):
            assert self.seen.setdefault(job.id, job.state) == job.state
            assert (job.state == "cancelled") == (job.id in self.cancelled)


TestLifeCycle = LifeCycle.TestCase
TestLifeCycle.settings = settings(max_examples=80, stateful_step_count=30)


def test_no_state_is_skipped_or_left_once_ended(tmp_path):
    journal = Journal(tmp_path / "journal.sqlite")
    job = journal.add(Job(name="", state="receiving")).id
    steps = [
        lambda: journal.close_study(job),
        lambda: journal.start_computing(job, "model"),
        lambda: journal.end(job, "done"),
    ]
    for due in [*steps, None]:
        for other in (
            step
            for step in (*steps, lambda: journal.add(Job(name="", state="done")))
            if step is not due
        ):
            with pytest.raises(JobStateError):
                other()
        assert due is None or due()
