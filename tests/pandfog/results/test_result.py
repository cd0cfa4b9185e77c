import json
import os
import re

import highdicom as hd
import numpy as np
import pydicom
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pandfog
from builders.scans import GUIDED_MODEL, datasets, enhanced, save, write_series
from pandfog.errors import OutputError
from pandfog.image.segments import CONSOLIDATION, RIGHT_LUNG
from pandfog.inference.bundle import Bundle, load_bundle
from pandfog.results import folder as files
from pandfog.results import result as result_module
from pandfog.results.dicom.segmentation import cielab
from pandfog.results.refusal import save_refusal
from pandfog.scans.dicom import study_of
from support import (
    dicom_errors,
    four_masks,
    has_masks_of,
    members_of,
    program,
    run,
    segments_by_itk,
)

HOSTILE = '<script>alert("x")</script>^Müller=山田'


def test_report_json_has_the_promised_keys(phantom_result, tmp_path):
    phantom_result.save(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert {
        "schema_version",
        "lungs",
        "severity",
        "source",
        "warnings",
        "model",
        "placement",
        "timings",
    } <= set(report)
    assert set(report["lungs"]["total"]) == {
        "volume_ml",
        "ground_glass_ml",
        "consolidation_ml",
        "involved_percent",
        "involved_range_percent",
        "effusion_ml",
        "mean_hu",
        "low_attenuation_percent",
        "well_aerated_percent",
        "peripheral_percent",
        "histogram_percent",
    }
    assert set(report["lobes"]["left_lower"]) == {*report["lungs"]["total"], "score"}
    score = sum(lobe["score"] for lobe in report["lobes"].values())
    assert report["severity"] == {"ct_grade": 1, "withheld": None, "ct_score": score}
    assert report["placement"] == {"edge": 40, "cloud": 0}
    assert has_masks_of(tmp_path, phantom_result)


@pytest.mark.parametrize("multi_frame", [False, True])
def test_the_segmentation_matches_the_masks_from_the_first_slice_to_the_last(
    phantom, tmp_path, multi_frame
):
    images = list(datasets(phantom[0][:, 1:, 14:23], phantom[1]))
    result = pandfog.segment(save(tmp_path / "scan", [enhanced(images)] if multi_frame else images))
    result.save(tmp_path)
    assert result.lungs.any(axis=(0, 1)).all()
    np.testing.assert_array_equal(segments_by_itk(tmp_path / "seg.dcm", result), four_masks(result))
    assert [dicom_errors(tmp_path / name) for name in files.DICOM_FILES] == [[], [], []]


def test_frames_that_do_not_end_on_a_byte_refer_to_their_source_images(phantom, tmp_path):
    images = list(datasets(phantom[0][1:, 3:, 14:23], phantom[1]))
    (result := pandfog.segment(save(tmp_path / "scan", images))).save(tmp_path)
    read = hd.seg.segread(tmp_path / "seg.dcm").get_pixels_by_source_instance(
        [i.SOPInstanceUID for i in images], segment_numbers=[1, 2, 3, 4]
    )
    np.testing.assert_array_equal(read.T, four_masks(result))


def test_the_measurement_report_is_unverified_and_carries_figures_and_warnings(phantom, tmp_path):
    result = pandfog.segment(
        write_series(tmp_path / "scan", *phantom, PatientAge="010Y", PatientName=HOSTILE),
        model=GUIDED_MODEL,
    )
    result.save(tmp_path)
    document = hd.sr.srread(tmp_path / "sr.dcm")
    right = document.content[0].ContentSequence[-2].ContentSequence[0]
    _, *lobes = document.content[0].ContentSequence[-1].ContentSequence
    parts = result.report.lungs.right, *result.report.lobes.named().values()
    for group, part in zip((right, *lobes), parts, strict=True):
        figures = part.model_dump(
            exclude_none=True, exclude={"histogram_percent", "involved_range_percent"}
        )
        keys = sorted(figures, key=lambda key: not key.endswith("_ml"))
        numbers = [item.value for item in group.ContentSequence if item.ValueType == "NUM"]
        assert numbers == [figures[key] for key in keys]
    assert (document.VerificationFlag, document.PatientName, document.StudyInstanceUID) == (
        "UNVERIFIED",
        HOSTILE,
        "2.25.1",
    )
    texts = [element.value for element in document.iterall() if element.keyword == "TextValue"]
    assert len(result.report.cautions()) == 6
    assert set(result.report.cautions()) <= set(texts)


def test_effusion_and_the_range_reach_every_file(phantom_series, tmp_path):
    guided = load_bundle(GUIDED_MODEL)
    model = Bundle.pack(guided.manifest.model_copy(update={"spread": 0.5}), members_of(guided))
    (result := pandfog.segment(phantom_series, model=model)).save(tmp_path)
    total, page = result.report.lungs.total, (tmp_path / "report.html").read_text()
    low, high = total.involved_range_percent
    assert low < total.involved_percent < high
    assert f"{low:g} to {high:g} %" in page
    assert "Left effusion" in page
    assert "effusion" not in result.report.not_assessed
    assert (tmp_path / "effusion.nii.gz").exists()
    assert hd.seg.segread(tmp_path / "seg.dcm").number_of_segments == 6
    assert [dicom_errors(tmp_path / f"{name}.dcm") for name in ("seg", "sr")] == [[], []]


def test_a_refused_study_gets_a_valid_picture(phantom_series, tmp_path):
    save_refusal(tmp_path, "Slices are missing.", study_of(phantom_series, ValueError()))
    picture = pydicom.dcmread(tmp_path / "summary.dcm")
    assert (picture.StudyInstanceUID, picture.SeriesDescription) == (
        "2.25.1",
        "PANDFOG: not analysed",
    )
    assert picture.pixel_array.any()
    assert dicom_errors(tmp_path / "summary.dcm") == []


def test_the_page_keeps_names_as_text_needs_no_network_and_prints_on_one_a4_sheet(
    phantom, tmp_path
):
    pandfog.segment(
        write_series(tmp_path / "scan", *phantom, PatientName=HOSTILE, SeriesDescription="<b>x")
    ).save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "Müller" in page
    assert not re.search(r"<script|<b>x|https?:", page)
    assert not re.search(
        "COVID|pneumonia|normal",
        re.sub(r"(?s)<style>.*</style>|base64,[^\"]*", "", page),
        re.IGNORECASE,
    )
    quiet = [
        f"--disable-{what}"
        for what in ("gpu", "quic", "background-networking", "component-update", "sync")
    ]
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    pdf = f"--print-to-pdf={tmp_path}/report.pdf"
    run(
        program("chromium"),
        "--headless",
        "--no-first-run",
        *quiet,
        *sandbox,
        f"--user-data-dir={tmp_path}/profile",
        pdf,
        tmp_path / "report.html",
    )
    facts = run(program("pdfinfo"), tmp_path / "report.pdf").stdout
    assert re.search(r"Pages:\s+1\n", facts)
    assert "(A4)" in facts


def test_a_failed_save_leaves_nothing_new_and_the_earlier_result_whole(
    phantom_result, tmp_path, monkeypatch
):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    phantom_result.save(tmp_path / "earlier")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(result_module, "write_mask", disk_full)
    for folder in ("earlier", "new/deep"):
        with pytest.raises(OutputError, match="No space left"):
            phantom_result.save(tmp_path / folder)
    assert set(tmp_path.rglob("*")) == {*before, tmp_path / "earlier"}
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_new_result_leaves_no_file_of_the_old_one(phantom_series, phantom_result, tmp_path):
    pandfog.segment(phantom_series).save(tmp_path)
    phantom_result.save(tmp_path)
    assert not list(tmp_path.glob("*.dcm"))


@given(st.tuples(*[st.integers(0, 255)] * 3))
@example(RIGHT_LUNG.colour)
@example(CONSOLIDATION.colour)
def test_a_segments_colour_in_dicom_is_that_of_the_pictures(colour):
    assert cielab(colour) == pytest.approx(hd.color.CIELabColor.from_rgb(*colour).value, abs=1)


@pytest.mark.parametrize("lossy_slices", [(), (7,), range(40)], ids=["none", "one", "all"])
def test_the_objects_say_what_the_source_says_of_loss_and_of_who_referred(
    phantom, tmp_path, lossy_slices
):
    images = list(
        datasets(*phantom, ReferringPhysicianName="Referrer^Rö", PositionReferenceIndicator="SN")
    )
    loss = {
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": 8.5,
        "LossyImageCompressionMethod": "ISO_15444_1",
    }
    for index in lossy_slices:
        images[index].update(loss)
    pandfog.segment(save(tmp_path / "scan", images)).save(tmp_path)
    segmentation, report, picture = (pydicom.dcmread(tmp_path / name) for name in files.DICOM_FILES)
    expected = list(loss.values()) if lossy_slices else ["00", None, None]
    assert [[dataset.get(keyword) for keyword in loss] for dataset in (segmentation, picture)] == [
        expected
    ] * 2
    assert [dataset.ReferringPhysicianName for dataset in (segmentation, report, picture)] == [
        "Referrer^Rö"
    ] * 3
    assert segmentation.PositionReferenceIndicator == "SN"
    assert [dicom_errors(tmp_path / name) for name in files.DICOM_FILES] == [[], [], []]
