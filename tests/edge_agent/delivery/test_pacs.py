"""What reaches the PACS: one live result for a study, under the right patient."""

import io
from collections import Counter
from contextlib import contextmanager

import pydicom
import pytest
from pydicom import uid
from pynetdicom import AE, evt

from builders.scans import datasets, save, write_series
from pandfog.process.children import free_port
from pandfog.results.report import read_report
from pandfog_edge.agent import running
from pandfog_edge.ingest.intake import take_in
from peers import dcmtk, ended, node, orthanc
from support import dicom_errors, eventually, has_masks_of

pytestmark = pytest.mark.slow
REFUSE_SEGMENTATIONS = """
function ReceivedInstanceFilter(dicom)
  assert(dicom.Modality ~= 'SEG')  -- to return false would drop it, and still answer with success
  return true
end
"""
CLASSES = {
    "SEG": uid.SegmentationStorage,
    "SR": uid.ComprehensiveSRStorage,
    "OT": uid.SecondaryCaptureImageStorage,
}
RESULT = ["OT", "SEG", "SR"]


@pytest.fixture
def ports():
    return {"gateway": free_port(), "pacs": free_port()}


@pytest.fixture
def clinic(machine, ports, tmp_path):
    """The settings and data folder of a gateway between a sender and a PACS."""
    senders = [{"ae_title": title, "host": "127.0.0.1"} for title in ("CT1", "PACS")]
    pacs = {"ae_title": "PACS", "host": "127.0.0.1", "port": ports["pacs"]}
    return machine(
        dicom=node(ports["gateway"]) | {"senders": senders},
        pacs=pacs,
        quiet_s=1.5,
        watch=tmp_path / "inbox",
    )


@contextmanager
def recording_pacs(port, modalities=RESULT):
    """Unlike Orthanc, it shows each time that an object is sent.

    It knows no other classes than these.
    """
    received, entity = [], AE("PACS")
    for modality in modalities:
        entity.add_supported_context(CLASSES[modality])
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    entity.start_server(("127.0.0.1", port), block=False, evt_handlers=handlers)
    try:
        yield received
    finally:
        entity.shutdown()


def settled(data, count):
    """The jobs, once there are no more than these and each is delivered."""
    return eventually(lambda: len(jobs := ended(data, count)) == count and jobs, timeout_s=30)


def live(jobs):
    return [job for job in jobs if not job.superseded_by]


def by_patient(objects):
    patients = {dataset.PatientID for dataset in objects}
    return {
        patient: sorted(d.Modality for d in objects if d.PatientID == patient)
        for patient in patients
    }


def corrected(images, **tags):
    for image in images:
        image.update(tags)
    return images


class TestOrthancAsSenderAndPacs:
    @pytest.fixture
    def start(self, ports, tmp_path):
        modalities = {"gateway": ["PANDFOG", "127.0.0.1", ports["gateway"]]}
        return lambda **more: orthanc(tmp_path, ports["pacs"], DicomModalities=modalities, **more)

    def forward(self, ask, images):
        """It sends the whole study, with whatever results it has of it."""
        for image in images:
            image.save_as(file := io.BytesIO())
            study = ask("/instances", "POST", body=file.getvalue()).json()["ParentStudy"]
        assert (
            ask("/modalities/gateway/store", "POST", json=[study]).json()["FailedInstancesCount"]
            == 0
        )

    def results(self, ask):
        series = [s for s in ask("/series?expand").json() if s["MainDicomTags"]["Modality"] != "CT"]
        return [
            pydicom.dcmread(io.BytesIO(ask(f"/instances/{i}/file").data))
            for s in series
            for i in s["Instances"]
        ]

    def test_one_live_result_which_follows_a_corrected_patient(
        self, start, clinic, chest, chest_result, tmp_path
    ):
        (settings, data), images = (
            clinic,
            [pydicom.dcmread(path) for path in sorted(chest.iterdir())],
        )
        wrong = images[0].PatientID
        with start() as ask, running(settings):
            self.forward(ask, images)
            (first,) = settled(data, 1)
            self.forward(ask, images[:1])
            assert settled(data, 1) == [first]
            assert by_patient(original := self.results(ask)) == {wrong: RESULT}

            self.forward(ask, corrected(images, PatientID="RIGHT", PatientName="Right^Patient"))
            first, second = settled(data, 2)
            results = self.results(ask)
        assert (first.superseded_by, live([first, second])) == (second.id, [second])
        assert by_patient(results) == {wrong: ["KO", "OT", *RESULT], "RIGHT": RESULT}
        assert has_masks_of(data.delivered_copy(second), chest_result)
        assert read_report(data.delivered_copy(second)).source.identity.patient_id == "RIGHT"
        assert "Withdrawn" in (data.delivered_copy(first) / "SUPERSEDED.txt").read_text()

        def cited(evidence):
            return {
                s.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
                for s in evidence[0].ReferencedSeriesSequence
            }

        notices = {d.Modality: d for d in results if "withdrawn" in d.SeriesDescription}
        (report,) = (d for d in results if (d.PatientID, d.Modality) == ("RIGHT", "SR"))
        assert cited(notices["KO"].CurrentRequestedProcedureEvidenceSequence) == {
            d.SOPInstanceUID for d in original
        }
        assert cited(report.PredecessorDocumentsSequence) == {
            d.SOPInstanceUID for d in original if d.Modality == "SR"
        }
        for notice in notices.values():
            notice.save_as(tmp_path / "notice.dcm")
            assert dicom_errors(tmp_path / "notice.dcm") == []
            assert b"Right" not in (tmp_path / "notice.dcm").read_bytes()

    def test_a_refused_segmentation_holds_back_neither_the_rest_nor_a_later_result(
        self, start, clinic, chest, tmp_path
    ):
        (settings, data), images = (
            clinic,
            [pydicom.dcmread(path) for path in sorted(chest.iterdir())],
        )
        (script := tmp_path / "refuse.lua").write_text(REFUSE_SEGMENTATIONS)
        with start(LuaScripts=[str(script)]) as ask, running(settings):
            self.forward(ask, images[:60])
            eventually(lambda: len(self.results(ask)) == 2)
            self.forward(ask, images[60:])
            eventually(lambda: len(self.results(ask)) == 4, timeout_s=30)
            half, whole = eventually(
                lambda: (jobs := data.journal.recent(9))[-1].delivery_error and jobs
            )
            assert Counter(dataset.Modality for dataset in self.results(ask)) == {"SR": 2, "OT": 2}
        assert (half.delivered, half.superseded_by, whole.finding.ct_grade) == (True, whole.id, 1)
        assert "Segmentation Storage" in whole.delivery_error


def test_what_the_pacs_took_is_not_sent_again_while_it_refuses_the_rest(
    clinic, ports, phantom_series
):
    settings, data = clinic
    with running(settings):
        with recording_pacs(ports["pacs"], ["SR", "OT"]) as first:
            job = take_in(data, phantom_series)
            eventually(lambda: data.journal.get(job.id).delivery_error)
        with recording_pacs(ports["pacs"]) as second:
            settled(data, 1)
    assert (by_patient(first), by_patient(second)) == ({"P1": ["OT", "SR"]}, {"P1": ["SEG"]})


@pytest.mark.parametrize("route", ["node", "watched folder"])
def test_later_series_send_nothing_unless_they_are_better(clinic, ports, phantom, tmp_path, route):
    (settings, data), (voxels, affine) = clinic, phantom
    series = [
        (voxels, affine, {"ConvolutionKernel": "B70f"}),
        (voxels, affine, {"ConvolutionKernel": "B70f"}),
        (voxels.transpose(0, 2, 1), affine[:, [0, 2, 1, 3]], {}),
        (voxels, affine, {"ConvolutionKernel": "B30f"}),
    ]
    sent = []
    with recording_pacs(ports["pacs"]) as received, running(settings):
        for number, (*scan, tags) in enumerate(series, 2):
            folder = write_series(tmp_path / str(number), *scan, SeriesNumber=number, **tags)
            before = {path: path.stat().st_mtime_ns for path in data.jobs.glob("*/i*")}
            if route == "node":
                dcmtk("storescu", ports["gateway"], *folder.iterdir())
            else:
                (tmp_path / "inbox" / "study").mkdir(exist_ok=True)
                folder.rename(tmp_path / "inbox" / "study" / folder.name)
                eventually(
                    lambda b=before: (
                        b != {path: path.stat().st_mtime_ns for path in data.jobs.glob("*/i*")}
                    )
                )
            jobs = settled(data, 2 if number == 5 else 1)
            sent.append(len(received))
    assert sent == [3, 3, 3, 6]
    assert read_report(data.delivered_copy(*live(jobs))).source.choice.startswith(
        "Of series 2, 3, 4, 5, series 5"
    )


@pytest.mark.parametrize("route", ["node", "submit"])
@pytest.mark.parametrize(
    "correction",
    [{"PatientID": "P2"}, {"PatientName": "Other^Name"}, {"PatientBirthDate": "19610101"}],
)
def test_a_correction_by_any_route_and_of_any_detail_supersedes(
    clinic, ports, phantom, tmp_path, route, correction
):
    (settings, data), images = clinic, list(datasets(*phantom))
    with recording_pacs(ports["pacs"]) as received, running(settings):
        for count, tags in enumerate(({}, correction), 1):
            folder = save(tmp_path / str(count), corrected(images, **tags))
            dcmtk("storescu", ports["gateway"], *folder.iterdir()) if route == "node" else take_in(
                data, folder
            )
            jobs = settled(data, count)
    assert live(jobs) == [jobs[1]]
    ((keyword, value),) = correction.items()
    new = sorted(
        (d.get(keyword) == value, "withdrawn" in d.SeriesDescription) for d in received[3:]
    )
    assert new == [(False, True), *[(True, False)] * 3]


def test_a_stray_old_image_does_not_undo_a_correction_but_the_whole_series_does(
    clinic, ports, phantom, tmp_path
):
    (settings, data), images = clinic, list(datasets(*phantom))
    old = sorted(save(tmp_path / "old", images).iterdir())
    new = sorted(save(tmp_path / "new", corrected(images, PatientID="P2")).iterdir())
    standing = []
    with recording_pacs(ports["pacs"]) as received, running(settings):
        for count, files in enumerate((old, new, old[20:22], old), 1):
            dcmtk("storescu", ports["gateway"], *files)
            (job,) = live(settled(data, count))
            standing.append((job.finding.patient_id, job.finding.ct_grade, len(received)))
    assert standing == [("P1", 1, 3), ("P2", 1, 7), ("P2", 1, 7), ("P1", 1, 11)]


def test_two_patients_whose_studies_merely_share_a_uid_each_keep_their_result(
    clinic, ports, phantom, tmp_path
):
    settings, data = clinic
    folders = [write_series(tmp_path / name, *phantom, PatientID=name) for name in ("P1", "P2")]
    with recording_pacs(ports["pacs"]) as received, running(settings):
        dcmtk(
            "storescu", ports["gateway"], *(file for folder in folders for file in folder.iterdir())
        )
        assert len(live(settled(data, 2))) == 2
    assert by_patient(received) == {"P1": RESULT, "P2": RESULT}
