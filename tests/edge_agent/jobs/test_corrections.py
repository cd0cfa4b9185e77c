"""Whose result is live after a study has come in any order of parts and patients.

The real gathering, gateway and journal are stepped by hand, on a short stretch of the phantom.
"""

import io
import os
import shutil

import pytest

from builders.scans import datasets, save
from pandfog_edge.delivery.courier import Courier
from pandfog_edge.ingest.intake import redo, take_in
from pandfog_edge.ingest.studies import Studies
from pandfog_edge.jobs.gateway import Gateway

WHOLE, FIRST_HALF, SECOND_HALF, STRAY = slice(None), slice(4), slice(4, None), slice(2, 3)


class Clinic:
    def __init__(self, data, phantom):
        self.data, self.gateway, self.studies = data, Gateway("box", data), Studies(data)
        voxels, affine = phantom[0][:, :, 16:24], phantom[1]
        self.series = {n: list(datasets(voxels, affine, SeriesNumber=n)) for n in (2, 3)}

    def images(self, patient, part=WHOLE, series=2):
        for image in self.series[series][part]:
            image.PatientID, image.PatientName = patient, patient
            yield image

    def send(self, *arguments, **options):
        for image in self.images(*arguments, **options):
            image.save_as(file := io.BytesIO(), enforce_file_format=True)
            self.studies.receive(image, file.getvalue())

    def close_studies(self):
        for job in self.data.journal.undelivered("receiving"):
            self.data.journal.close_study(job.id)

    def live(self):
        """Once all is measured: the patient and the number of slices of each live result."""
        self.close_studies()
        while self.gateway.store_next() or self.gateway.finish_next() or self.gateway.take_over():
            pass
        Courier(self.data).deliver()
        return [(job.patient.patient_id, job.images.slices) for job in self.jobs(live=True)]

    def jobs(self, live=False):
        return [job for job in self.data.journal.recent(-1) if not (live and job.superseded_by)]


@pytest.fixture
def clinic(machine, phantom):
    return Clinic(machine()[1], phantom)


@pytest.fixture
def corrected(clinic):
    for patient in ("wrong", "right"):
        clinic.send(patient)
        assert clinic.live() == [(patient, 8)]
    return clinic


@pytest.mark.parametrize("read_first", ["the correction", "the stray"])
@pytest.mark.parametrize("stray", [{"part": STRAY}, {"part": STRAY, "series": 3}])
def test_a_stray_that_comes_before_the_correction_is_read_changes_nothing(
    clinic, stray, read_first
):
    clinic.send("wrong")
    clinic.live()
    clinic.send("right")
    clinic.send("wrong", **stray)
    if read_first == "the stray":
        clinic.data.journal.close_study(clinic.jobs()[-1].id)
        clinic.gateway.store_next()
    assert clinic.live() == [("right", 8)]


@pytest.mark.parametrize("withdrawn_job", ["kept", "deleted"])
@pytest.mark.parametrize("stray", [{"part": STRAY}, {"series": 3}], ids=["images", "a series"])
def test_what_still_comes_under_the_old_patient_is_withdrawn(corrected, stray, withdrawn_job):
    if withdrawn_job == "deleted":
        corrected.data.remove(corrected.jobs()[0].id, keep_copies=False)
    corrected.send("wrong", **stray)
    assert corrected.live() == [("right", 8)]


def test_a_correction_is_undone_by_the_whole_series_in_two_bursts(corrected):
    corrected.send("wrong", FIRST_HALF)
    assert corrected.live() == [("right", 8)]
    corrected.send("wrong", SECOND_HALF)
    assert corrected.live() == [("wrong", 8)]


def test_a_correction_is_undone_before_it_is_read(clinic):
    clinic.send("first")
    clinic.live()
    clinic.send("second")
    clinic.send("first")
    assert clinic.live() == [("first", 8)]


def test_a_series_that_was_merged_still_counts_for_a_correction(clinic):
    for series in (2, 3):
        clinic.send("wrong", series=series)
        clinic.live()
    assert len(clinic.jobs()) == 1
    clinic.send("right", series=3)
    assert clinic.live() == [("right", 8)]


def test_old_files_in_the_watched_folder_undo_no_correction(corrected, tmp_path):
    for file in save(folder := tmp_path / "old", corrected.images("wrong")).iterdir():
        os.utime(file, (0, 0))
    (folder / "note.txt").write_text("do not use")
    take_in(corrected.data, folder, watched=("old", "1"))
    assert corrected.live() == [("right", 8)]
    fresh = shutil.copytree(folder, tmp_path / "new", copy_function=shutil.copyfile)
    take_in(corrected.data, fresh, watched=("new", "1"))
    assert corrected.live() == [("wrong", 8)]


def test_a_result_under_no_id_is_withdrawn_when_the_id_comes(clinic):
    for patient in ("", "right"):
        clinic.send(patient)
        assert clinic.live() == [(patient, 8)]
    assert [job.withdrawn for job in clinic.jobs()] == [True, False]


def test_a_redo_of_half_a_series_does_not_stay_beside_the_whole(clinic, tmp_path):
    half = take_in(clinic.data, save(tmp_path / "half", clinic.images("P1", FIRST_HALF)))
    clinic.live()
    take_in(clinic.data, save(tmp_path / "whole", clinic.images("P1")))
    redo(clinic.data, half.id, urgent=False, series=None)
    assert clinic.live() == [("P1", 8)]


def test_deleting_a_result_takes_its_cancelled_redo_along(clinic):
    clinic.send("P1")
    clinic.live()
    (job,) = clinic.jobs()
    clinic.gateway.cancel(redo(clinic.data, job.id, urgent=False, series=None).id)
    clinic.live()
    clinic.data.remove(job.id, keep_copies=False)
    assert (clinic.jobs(), list(clinic.data.jobs.iterdir())) == ([], [])
