import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pandfog
from builders.scans import write_nifti
from pandfog.errors import DamagedScanError, ScanTooLargeError, UnsuitableScanError
from support import canonical


@pytest.mark.slow
@settings(max_examples=12)
@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from((1, -1))] * 3),
    dtype=st.sampled_from(("<i2", ">i2", "i4", "f4", "f8", "u2")),
    unit=st.sampled_from((("mm", 1), ("meter", 1e-3), ("micron", 1e3), ("unknown", 1))),
    kind=st.sampled_from((nib.Nifti1Image, nib.Nifti2Image)),
    suffix=st.sampled_from((".nii", ".nii.gz")),
)
def test_any_layout_gives_one_result_on_the_inputs_own_grid(
    phantom, phantom_result, tmp_path_factory, axes, flips, dtype, unit, kind, suffix
):
    turned = nib.Nifti1Image(*phantom).as_reoriented(np.column_stack([axes, flips]))
    voxels, offset = np.asarray(turned.dataobj), 1024 * (dtype == "u2")
    stored = (voxels + offset).astype(dtype)
    if stored.dtype.kind == "f":
        stored[voxels == -1024] = np.nan
    header = kind.header_class(endianness=">" if dtype == ">i2" else "<")
    image = kind(stored, np.diag([unit[1]] * 3 + [1]) @ turned.affine, header, dtype=stored.dtype)
    image.header.set_xyzt_units(unit[0])
    image.header.set_slope_inter(1, -offset)
    image.to_filename(path := tmp_path_factory.mktemp("scan") / f"scan{suffix}")

    (result := pandfog.segment(path)).save(path.parent)

    assert result.report.lungs.total.volume_ml == pytest.approx(
        phantom_result.report.lungs.total.volume_ml, rel=1e-4
    )
    for name in ("lungs", "lesions"):
        saved = nib.load(path.parent / f"{name}.nii.gz")
        assert saved.shape == image.shape
        np.testing.assert_array_equal(saved.affine, nib.load(path).affine)
        expected, _ = canonical(getattr(phantom_result, name), phantom_result.affine)
        np.testing.assert_array_equal(
            canonical(np.asarray(saved.dataobj), turned.affine)[0], expected
        )


@pytest.mark.parametrize("index", [np.s_[:, :, 20], np.s_[:, :, 20:21], np.s_[:, :, :, None]])
def test_a_single_slice_and_a_fourth_axis_of_one_keep_their_shape(phantom, tmp_path, index):
    skewed = phantom[1] + np.outer([1, 0, 0, 0], [0, 0.01, 0.02, 0])
    pandfog.segment(write_nifti(tmp_path / "scan.nii", phantom[0][index], skewed)).save(tmp_path)
    saved = nib.load(tmp_path / "lungs.nii.gz")
    assert saved.shape == phantom[0][index].shape
    assert set(np.unique(saved.dataobj)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hu: np.clip((hu + 1350) / 1500 * 255, 0, 255).astype("u1"), "windowed 8-bit"),
        (lambda hu: (hu + 1024) / 2000, "normalised"),
        (lambda hu: hu + 1024, "lowest value is 0"),
        (lambda hu: np.pad(hu + 1024, 8, constant_values=-2000), "air is stored as 0"),
        (lambda hu: np.clip(hu, -160, 240), "lowest value is -160"),
        (lambda hu: hu - 1024, "not in Hounsfield units"),
        (lambda hu: np.stack([hu, hu], axis=-1), "several volumes"),
    ],
)
def test_what_is_not_in_hounsfield_units_is_refused(phantom, tmp_path, change, message):
    with pytest.raises(UnsuitableScanError, match=message):
        pandfog.segment(write_nifti(tmp_path / "scan.nii", change(phantom[0]), phantom[1]))


def test_no_sides_without_orientation(phantom, tmp_path):
    with pytest.raises(UnsuitableScanError, match="left and right"):
        pandfog.segment(write_nifti(tmp_path / "scan.nii", phantom[0], None))


@pytest.mark.parametrize("name", ["scan.nii", "scan.nii.gz"])
@pytest.mark.parametrize("keep", [0, 100, 5000, -3])
def test_a_truncated_file_is_refused(phantom, tmp_path, name, keep):
    path = write_nifti(tmp_path / name, *phantom)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(DamagedScanError, match=name):
        pandfog.segment(path)


def test_a_huge_header_is_refused_unread(tmp_path):
    header = nib.Nifti1Image(np.zeros((2, 2, 2), "i2"), np.eye(4)).header
    header.set_data_shape((4000, 4000, 4000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(ScanTooLargeError):
        pandfog.read_scan(tmp_path / "huge.nii")
