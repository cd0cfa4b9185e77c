import shutil

import cc3d
import numpy as np
import pytest

import pandfog
import robustness
from builders.scans import datasets, restack, save, voxels_of, write_series
from pandfog.analysis.change import smallest_change_points
from pandfog.errors import DamagedScanError, UnsuitableScanError
from pandfog.phantom import chest_phantom
from pandfog.process import cores


def segment(voxels, affine):
    return pandfog.segment(pandfog.Volume.from_array(voxels, affine))


def centre_mm(result, mask):
    return (result.affine @ (*np.argwhere(mask).mean(axis=0), 1))[:3]


def test_a_real_chest_has_two_lungs_on_their_sides_no_table_and_a_grade(chest_result):
    report, lungs = chest_result.report, chest_result.lungs
    assert (
        centre_mm(chest_result, lungs == 1)[0] > centre_mm(chest_result, lungs == 2)[0] + 80
    )  # x is to the right
    assert not lungs[:, 370:].any()  # behind the patient's back
    assert cc3d.connected_components(lungs > 0, return_N=True)[1] <= 4
    assert 2800 < report.lungs.total.volume_ml < 3800
    assert 4 < report.lungs.total.involved_percent < 25
    assert report.severity.ct_grade == 1


@pytest.mark.slow
def test_noise_kernel_thickness_and_plane_move_a_real_chest_little(chest):
    original, moved = robustness.shifts(chest)
    assert np.abs(list(moved.values())).max() <= 2
    assert (
        np.abs(list(moved.values())) <= [smallest_change_points(percent) for percent in original]
    ).all()


def test_the_figures_are_the_masks_counted(phantom_result):
    voxel_ml = abs(np.linalg.det(phantom_result.affine)) / 1000
    lungs, lesions = phantom_result.lungs, phantom_result.lesions
    assert not lesions[lungs == 0].any()
    for figures, side in (
        (phantom_result.report.lungs.right, 1),
        (phantom_result.report.lungs.left, 2),
    ):
        counted = [
            voxel_ml * np.sum((lungs == side) & kind) for kind in (True, lesions == 1, lesions == 2)
        ]
        assert [
            figures.volume_ml,
            figures.ground_glass_ml,
            figures.consolidation_ml,
        ] == pytest.approx(counted, abs=0.01)
        assert figures.involved_percent == pytest.approx(
            100 * sum(counted[1:]) / counted[0], abs=0.01
        )
    assert (
        phantom_result.report.lungs.right.involved_percent
        > 2 * phantom_result.report.lungs.left.involved_percent
    )


def test_one_core_gives_the_same_masks(phantom, phantom_result, monkeypatch):
    monkeypatch.setattr(cores, "_limit", 1)
    np.testing.assert_array_equal(segment(*phantom).lesions, phantom_result.lesions)


def test_very_thin_slices_are_averaged_and_each_gets_a_mask():
    voxels, affine = chest_phantom(1, slices=40, side=160)
    affine[2, 2] = 0.5
    result = segment(voxels[:, :, 18:25].repeat(3, axis=2), affine)
    assert result.lungs.any(axis=(0, 1)).all()
    assert result.report.placement.edge == 21


@pytest.fixture(scope="module")
def thin(tmp_path_factory, chest):
    """Five centimetres of the real chest, at 1.25 mm."""
    return restack(tmp_path_factory.mktemp("thin"), 55 + np.arange(40) / 2, 1.25)


def test_slice_subsampling_changes_little_and_still_notices_a_damaged_slice_that_it_leaves_out(
    thin, tmp_path
):
    fast, full = (pandfog.segment(thin, every_slice=every) for every in (False, True))
    np.testing.assert_array_equal(fast.lungs[:, :, ::2], fast.lungs[:, :, 1::2])
    assert (full.lungs[:, :, ::2] != full.lungs[:, :, 1::2]).any()
    assert fast.report.lungs.total.involved_percent == pytest.approx(
        full.report.lungs.total.involved_percent, abs=1
    )
    unseen = shutil.copytree(thin, tmp_path / "scan") / "0003.dcm"
    unseen.write_bytes(unseen.read_bytes()[:-5000])
    with pytest.raises(DamagedScanError, match="0003"):
        pandfog.segment(unseen.parent)
    voxels, affine = voxels_of(thin)
    voxels[:, :, 9] = 0
    with pytest.raises(DamagedScanError, match="blank"):
        segment(voxels, affine)


def test_no_slice_is_left_out_where_some_lie_far_apart(tmp_path):
    voxels, affine = chest_phantom(1, slices=40, side=160)
    images = list(datasets(voxels, affine))
    for index, image in enumerate(images):
        image.ImagePositionPatient[2] = index + 4 * max(0, index - 37)
    assert pandfog.segment(save(tmp_path, images)).report.slices_per_outline == 1


class TestWithheld:
    @pytest.mark.parametrize(
        ("part", "edge"),
        [(np.s_[:, :, :26], "top"), (np.s_[:, :, 18:], "bottom"), (np.s_[38:], "sides")],
    )
    def test_lungs_partly_in_view(self, phantom, part, edge):
        severity = segment(phantom[0][part], phantom[1]).report.severity
        assert severity.ct_grade is None
        assert f"off at the {edge}." in severity.withheld

    def test_a_child(self, phantom, tmp_path):
        assert (
            "child"
            in pandfog.segment(
                write_series(tmp_path, *phantom, PatientAge="012Y")
            ).report.severity.withheld
        )

    def test_an_implausible_volume(self, phantom):
        assert (
            "implausible"
            in segment(phantom[0], phantom[1] @ np.diag([1, 1, 0.2, 1])).report.severity.withheld
        )

    def test_an_airless_lung_never_looks_healthy(self, chest, chest_result):
        voxels, affine = robustness.voxels_of(chest)
        right = robustness.ndimage.binary_dilation(chest_result.lungs == 1, iterations=2)
        voxels[right] = np.random.default_rng(0).normal(35, 20, right.sum())
        severity = segment(voxels, affine).report.severity
        assert severity.ct_grade == 4 or "right lung" in severity.withheld

    def test_a_body_without_lungs_is_refused(self, phantom):
        with pytest.raises(UnsuitableScanError, match="not look like a chest"):
            segment(phantom[0][:, :, :1].repeat(20, axis=2), phantom[1])
