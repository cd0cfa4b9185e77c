import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandfog.analysis.doubts import examine
from pandfog.analysis.measurements import involved_range
from pandfog.image.segmentation import Segmentation
from pandfog.image.volume import Geometry
from pandfog.inference.anatomy import Anatomy, Part
from pandfog.inference.bundle import load_bundle

SETTINGS = load_bundle().manifest.preprocessing
GEOMETRY = Geometry.checked((20, 64, 64), np.diag([-4, -4, 10, 1]))
LUNG, PATCH = np.s_[:, 8:56, 8:56], np.s_[4:7, 8:56, 8:56]
BACK = np.s_[4:7, 44:56, 8:56]


def doubts_of(patch_hu=-850, clear_hu=-850, lesion=0, outlined=1, fluid=0, patch=PATCH):
    hu, (lungs, lesions) = np.zeros((20, 64, 64), "i2"), np.zeros((2, 20, 64, 64), "u1")
    maps = np.zeros((3, 20, 64, 64), "u1")
    hu[LUNG], lungs[LUNG], maps[Part.LUNG][LUNG] = clear_hu, 1, 255
    hu[patch], lungs[patch], lesions[patch] = patch_hu, outlined, lesion
    maps[Part.EFFUSION][patch] = fluid
    masks = {"lungs": lungs.T, "lesions": lesions.T}
    segmentation = Segmentation.from_masks(masks, GEOMETRY, dict.fromkeys(masks, "model"))
    return examine(segmentation, SETTINGS.to_grey(hu), SETTINGS, Anatomy(maps, None)).doubts


def test_masks_that_agree_with_the_densities_raise_no_doubt():
    assert doubts_of() == doubts_of(patch_hu=-400, lesion=1) == []
    assert doubts_of(patch_hu=-650, lesion=1) == doubts_of(-300, lesion=1, patch=BACK) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"patch_hu": -400}, "Dense lung is not marked"),
        ({"lesion": 1}, "as dark as clear lung"),
        ({"patch_hu": 30, "outlined": 0}, "networks disagree"),
        ({"fluid": 255}, "pleural fluid"),
        ({"patch_hu": -650, "lesion": 1, "patch": BACK}, "dependent density"),
    ],
)
def test_a_doubt_names_the_slices_that_show_it(change, words):
    (doubt,) = doubts_of(**change)
    assert words in doubt.reason
    assert doubt.slices == (14, 15, 16)


def test_lung_unlike_the_training_data_is_a_doubt():
    (doubt,) = doubts_of(clear_hu=-970)
    assert "emphysema" in str(doubt)
    assert not doubt.withholds_grade
    assert [doubt.withholds_grade for doubt in doubts_of(-600, clear_hu=-600)] == [True]


@given(st.floats(0, 100), st.floats(0, 3))
def test_a_range_holds_its_figure_and_stays_a_percentage(percent, spread):
    low, high = involved_range(percent, spread)
    assert 0 <= low <= percent + 1e-9
    assert percent - 1e-9 <= high <= 100
