import json

import numpy as np
import pytest

import pandfog
from builders.scans import voxels_of, write_series
from pandfog.analysis.header_check import check_header
from pandfog.image.source import Source
from pandfog.inference.anatomy import Pose
from pandfog.results import folder as files
from support import cli, dicom_errors

UPRIGHT = Pose(
    upside_down=0,
    back_to_front=0,
    mirrored=0,
    axes_swapped=0,
    width=1,
    length=1,
    in_view=1,
    extent_mm=(213, 175, 260),
)


@pytest.mark.parametrize(
    ("change", "age_years", "words"),
    [
        ({}, None, None),
        ({"mirrored": 0.99}, None, "right and left, unless the patient has situs inversus"),
        ({"mirrored": 0.99, "in_view": 0.2}, None, None),
        ({"back_to_front": 0.99, "mirrored": 0.99}, None, "front and back, and right and left"),
        ({"extent_mm": (213, 105, 156)}, None, None),
        ({"width": 0.8, "extent_mm": (213, 105, 156)}, None, "0.6 times as wide"),
        ({"width": 0.8, "extent_mm": (213, 105, 156)}, 0, None),
        ({"length": 1.3, "extent_mm": (426, 175, 260)}, 40, "2.0 times as long"),
        ({"axes_swapped": 0.99}, None, "axes"),
    ],
)
def test_the_reason_names_what_is_contradicted(phantom, change, age_years, words):
    volume = pandfog.Volume.from_array(*phantom)
    volume.source = Source(age_years=age_years)
    reason = check_header(UPRIGHT.model_copy(update=change), volume).reason
    assert reason is None if words is None else words in reason


@pytest.mark.slow
def test_a_mirrored_chest_keeps_its_totals_and_no_file_states_a_side(chest, tmp_path):
    voxels, affine = voxels_of(chest)
    voxels, affine = voxels[::2, ::2, ::2], affine @ np.diag([2, 2, 2, 1])
    true = pandfog.segment(pandfog.Volume.from_array(voxels, affine)).report.lungs.total
    cli(
        "segment",
        write_series(tmp_path / "in", voxels[::-1], affine),
        "-o",
        out := tmp_path / "out",
    )
    report = json.loads((out / "report.json").read_text())
    assert report["severity"]["ct_grade"] is None
    assert "right and left" in report["severity"]["withheld"]
    assert set(report["lungs"]["right"].values()) == set(report["lungs"]["left"].values()) == {None}
    assert report["lungs"]["total"]["volume_ml"] == pytest.approx(true.volume_ml, rel=0.02)
    stated = [segment["key"] for segment in report["segments"] if segment["volume_ml"] is not None]
    assert stated == ["ground_glass", "consolidation"]
    assert "withheld" in (out / "report.html").read_text()
    assert [dicom_errors(out / name) for name in files.DICOM_FILES] == [[], [], []]
    assert "not comparable" in cli("compare", out, out, "-o", tmp_path / "change").stdout


def test_an_identity_affine_gives_masks_and_no_figure(phantom):
    result = pandfog.segment(pandfog.Volume.from_array(phantom[0].repeat(4, axis=2), np.eye(4)))
    assert result.lungs.any()
    assert "identity" in result.report.severity.withheld
    assert {value for _, lung in result.report.lungs for _, value in lung} == {None}
