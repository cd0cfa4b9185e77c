import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pandfog.analysis.densities import density_warnings
from pandfog.analysis.measurements import figures_of
from pandfog.image.segmentation import Segmentation
from pandfog.image.source import SHARP_KERNEL
from pandfog.image.volume import Geometry, Volume

ORIGINS = {"lungs": "given", "lesions": "given"}


def joined(volume, lungs, lesions):
    return Segmentation.from_masks({"lungs": lungs, "lesions": lesions}, volume.geometry, ORIGINS)


def assert_plain_arithmetic(figures, hu):
    hu = np.maximum(hu, -1024)
    assert figures.mean_hu == pytest.approx(hu.mean(), abs=0.051)
    assert figures.low_attenuation_percent == pytest.approx(100 * np.mean(hu < -950), abs=0.0051)
    aerated = (hu >= -950) & (hu <= -700)
    assert figures.well_aerated_percent == pytest.approx(100 * aerated.mean(), abs=0.0051)
    counts = np.histogram(hu, [-1024, *range(-1000, 201, 50), 2**15])[0]
    assert figures.histogram_percent == pytest.approx(100 * counts / hu.size, abs=0.0051)


@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from((1, -1))] * 3),
    seed=st.integers(0, 99),
)
def test_densities_are_plain_arithmetic_in_any_orientation(axes, flips, seed):
    rng = np.random.default_rng(seed)
    lungs = rng.integers(3, size=(5, 6, 7), dtype=np.uint8)
    hu = rng.choice([-3000, -1000, -951, -950, -700, -699, 199, 200, 30000], lungs.shape)
    affine = nib.orientations.inv_ornt_aff(np.column_stack([axes, flips]), lungs.shape)
    volume = Volume.from_array(hu, affine * [2, 3, 4, 1])
    figures, *_ = figures_of(joined(volume, lungs, 0 * lungs), volume)
    assert_plain_arithmetic(figures.left, hu[lungs == 2])
    assert_plain_arithmetic(figures.total, hu[lungs > 0])
    assert figures.total.peripheral_percent is None


def test_a_results_densities_come_from_the_voxels_under_its_saved_masks(phantom, phantom_result):
    assert_plain_arithmetic(
        phantom_result.report.lungs.right, phantom[0][phantom_result.lungs == 1]
    )
    for value, (_, lobe) in enumerate(phantom_result.report.lobes, 1):
        assert_plain_arithmetic(lobe, phantom[0][phantom_result.lobes == value])


def test_a_slice_counts_by_its_thickness():
    hu, lungs = np.array([-900, -100]).reshape(2, 1, 1), np.ones((1, 1, 2), np.uint8)
    volume = Volume(hu, Geometry.checked((2, 1, 1), np.eye(4), [3, 1]))
    assert figures_of(joined(volume, lungs, 0 * lungs), volume)[0].total.mean_hu == -700


@pytest.mark.parametrize("pixel_mm", [(1, 1), (0.7, 1.6)])
def test_the_periphery_lies_at_the_chest_wall_and_not_at_the_heart(pixel_mm):
    x, y = (np.arange(-130, 130, mm) for mm in pixel_mm)
    chest = np.hypot(x[:, None] / 120, y / 90) < 1
    lungs = (chest * np.select([x < -8, x > 8], [1, 2])[:, None]).astype("u1")[..., None]
    volume = Volume.from_array(np.zeros(lungs.shape), np.diag([-pixel_mm[0], -pixel_mm[1], 2, 1]))
    depth_mm = ndimage.distance_transform_edt(chest, pixel_mm)[..., None]

    def peripheral(lesions):
        segmentation = joined(volume, lungs, (lesions & (lungs > 0)).astype("u1"))
        return figures_of(segmentation, volume)[0].total.peripheral_percent

    assert (peripheral(depth_mm < 14), peripheral(depth_mm > 17)) == (100, 0)
    assert peripheral(lungs > 0) == pytest.approx(100 * np.mean(depth_mm[lungs > 0] <= 15), abs=1)
    both = peripheral(lungs == 1)
    lungs *= lungs == 1
    assert peripheral(lungs == 1) == both


@pytest.mark.parametrize(
    ("step_mm", "noise_hu", "cause"), [(1, 25, None), (5, 10, "5.0 mm thick"), (1, 45, "noise")]
)
def test_thick_or_noisy_slices_get_a_warning(step_mm, noise_hu, cause):
    hu, lungs = np.random.default_rng(0).normal(-800, noise_hu, (40, 40, 2)), np.ones((40, 40, 2))
    volume = Volume.from_array(hu, np.diag([-1, -1, step_mm, 1]))
    warnings = list(density_warnings(joined(volume, lungs, 0 * lungs), volume))
    assert [cause in warning for warning in warnings] == [True] * bool(cause)


def test_sharp_kernels_are_known_by_name():
    sharp = "LUNG", "BONEPLUS", "B70f", "Bl57d 3", "I50f", "FC51", "YB", "L"
    soft = "STANDARD", "SOFT", "B31f", "Br40d 3", "FC08", "B", ""
    assert [kernel for kernel in (*sharp, *soft) if SHARP_KERNEL.search(kernel)] == list(sharp)
