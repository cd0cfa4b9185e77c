import numpy as np
import pytest

from builders.scans import GUIDED_MODEL
from pandfog.analysis.cleanup import to_segmentation
from pandfog.analysis.measurements import LungFigures, Lungs
from pandfog.analysis.severity import Checks, assess
from pandfog.image.grid import Grid
from pandfog.image.segmentation import Segmentation, look_up
from pandfog.image.volume import Geometry
from pandfog.inference.anatomy import Anatomy, Part
from pandfog.inference.bundle import load_bundle

GRID = Grid(
    shape=(12, 128, 128),
    box=(0, 0, 128, 128),
    group=1,
    context=1,
    spacing_mm=(3, 2.5, 2.5),
    midline=64,
)


GEOMETRY = Geometry.checked(GRID.shape, np.diag([-2.5, -2.5, 3, 1]))
CLEAR, GROUND_GLASS, EFFUSION = 1, 2, 4


def cleaned(labels, images, anatomy):
    manifest = load_bundle(GUIDED_MODEL).manifest
    return to_segmentation(labels, images, GRID, GEOMETRY, manifest, anatomy)[0]


def whole_in_view():
    lungs = np.zeros(GRID.shape[::-1], np.uint8)
    lungs[:, :, 5] = 1
    masks = {"lungs": lungs, "lesions": 0 * lungs}
    return Segmentation.from_masks(masks, GEOMETRY, dict.fromkeys(masks, "given"))


def sides_of(labels, anatomy=None, mask="lungs"):
    images = np.zeros(GRID.shape, np.uint8)
    images[:, 10:100, 6:122] = 190
    images[labels > 0] = 30
    segmentation = cleaned(labels, images, anatomy)
    return look_up(segmentation.values[mask], segmentation.labels)


def test_lungs_that_touch_are_cut_where_they_are_narrowest():
    labels = np.zeros(GRID.shape, np.uint8)
    labels[:, 20:90, 14:54] = labels[:, 20:90, 84:114] = CLEAR
    labels[:, 20:40, 54:74] = GROUND_GLASS  # the right lung reaches across the midline
    labels[:, 28:32, 74:84] = CLEAR
    sides = sides_of(labels)
    assert set(np.unique(sides[:, :, :72])) == {0, 1}
    assert set(np.unique(sides[:, :, 84:])) == {0, 2}


def test_the_anatomy_gives_the_sides_and_rules_out_what_lies_far_from_lung():
    labels, maps = np.zeros(GRID.shape, np.uint8), np.zeros((3, 12, 64, 64), np.uint8)
    labels[:, 20:90, 14:114] = CLEAR
    maps[Part.LUNG, 6:, 10:45, 7:57] = maps[Part.LEFT, :, :, 45:] = 255
    sides = sides_of(labels, Anatomy(maps, None))
    assert not sides[:4].any()
    assert sides[8, 50, [14, 86, 94, 113]].tolist() == [1, 1, 2, 2]


def test_effusion_takes_the_side_of_its_lung_and_is_no_lung():
    labels = np.zeros(GRID.shape, np.uint8)
    labels[:, 20:80, 14:54] = labels[:, 20:80, 84:114] = CLEAR
    labels[:, 80:90, 14:54] = labels[:, 80:90, 84:114] = labels[5, 94:98, 60:64] = EFFUSION
    assert not sides_of(labels.copy())[:, 80:].any()
    effusion = sides_of(labels, mask="effusion")
    assert effusion[5, [85, 85, 95, 50], [30, 100, 62, 30]].tolist() == [1, 2, 0, 0]


def test_specks_and_what_lies_outside_the_body_go():
    labels = np.zeros(GRID.shape, np.uint8)
    labels[:, 20:90, 14:54] = labels[:, 40:60, 84:104] = CLEAR
    labels[3, 80:84, 90:94] = labels[:, 108:116, 20:100] = GROUND_GLASS
    sides = sides_of(labels)
    assert not sides[:, 100:].any()
    assert not sides[:, 70:, 80:].any()
    assert (sides[:, 40:60, 84:104] == 2).all()


@pytest.mark.parametrize(
    ("worse", "grade"),
    [(0, 0), (0.49, 0), (0.5, 1), (24.99, 1), (25, 2), (50, 3), (75, 4), (100, 4)],
)
def test_the_grade_goes_by_the_worse_lung(worse, grade):
    def lung(percent):
        return LungFigures(
            volume_ml=2000,
            ground_glass_ml=20 * percent,
            consolidation_ml=0,
            involved_percent=percent,
        )

    severity, _ = assess(
        Lungs(right=lung(0), left=lung(worse), total=lung(worse / 2)),
        whole_in_view(),
        Checks(),
        None,
    )
    assert severity.ct_grade == grade
    assert "normal" not in severity.headline


@pytest.mark.parametrize(("left_ml", "grade"), [(1300, None), (1750, 0), (2300, None)])
def test_grade_0_needs_lungs_of_the_usual_proportions(left_ml, grade):
    right, left = (
        LungFigures(volume_ml=ml, ground_glass_ml=0, consolidation_ml=0, involved_percent=0)
        for ml in (2000, left_ml)
    )
    assert (
        assess(Lungs(right=right, left=left, total=right), whole_in_view(), Checks(), None)[
            0
        ].ct_grade
        == grade
    )
