import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandfog.analysis.measurements import figures_of
from pandfog.errors import UnsuitableScanError
from pandfog.image.segmentation import Segmentation
from pandfog.image.volume import Geometry, Volume

ORIGINS = {"lungs": "given", "lesions": "edited"}


@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from((1, -1))] * 3),
    seed=st.integers(0, 99),
)
def test_given_masks_come_back_as_they_were_and_measure_by_plain_arithmetic(axes, flips, seed):
    lungs, lesions = np.random.default_rng(seed).integers(3, size=(2, 5, 6, 7), dtype=np.uint8)
    lesions *= lungs > 0
    affine = nib.orientations.inv_ornt_aff(np.column_stack([axes, flips]), lungs.shape) * [
        10,
        10,
        10,
        1,
    ]
    geometry = Geometry.checked(lungs.T.shape, affine)
    segmentation = Segmentation.from_masks({"lungs": lungs, "lesions": lesions}, geometry, ORIGINS)
    np.testing.assert_array_equal(segmentation.mask("lungs"), lungs)
    np.testing.assert_array_equal(segmentation.mask("lesions"), lesions)
    figures, _, segments = figures_of(segmentation, Volume.from_array(lungs, affine))
    assert figures.left.volume_ml == np.sum(lungs == 2)
    assert figures.right.consolidation_ml == np.sum((lungs == 1) & (lesions == 2))
    assert [segment.origin for segment in segments] == ["given", "given", "edited", "edited"]


def test_lesions_outside_the_given_lungs_are_refused_and_not_read_as_health(phantom_result):
    lesions = phantom_result.lesions
    masks = {"lungs": phantom_result.lungs * (lesions == 0), "lesions": lesions}
    with pytest.raises(UnsuitableScanError, match="outside the lungs"):
        Segmentation.from_masks(masks, phantom_result.segmentation.geometry, ORIGINS)


@pytest.mark.parametrize("lesions", [np.full((2, 3, 4), 3), np.zeros((4, 3, 2))])
def test_an_unknown_value_or_another_shape_is_refused(lesions):
    masks = {"lungs": np.ones((2, 3, 4), np.uint8), "lesions": lesions.astype(np.uint8)}
    with pytest.raises(UnsuitableScanError, match="lesions mask"):
        Segmentation.from_masks(masks, Geometry.checked((4, 3, 2), np.eye(4)), ORIGINS)
