import cc3d
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandfog.editing.edits import Region, Stroke
from pandfog.editing.packed_masks import PackedMasks
from pandfog.editing.relabelling import edited, targets
from pandfog.errors import EditError
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import EFFUSIONS, STANDARD_SEGMENTS
from pandfog.image.volume import Volume

SEGMENTS = (*STANDARD_SEGMENTS, *EFFUSIONS)
SHAPE, SPACING_MM, BOX = (9, 24, 30), (4, 2, 1.5), (2, 1, 29, 22)
HU = np.random.default_rng(0).integers(-1000, 100, SHAPE)
VOLUME = Volume.from_array(HU.T, np.diag([-1.5, -2, 4, 1]))


def chest(seed=0):
    """Two blocks of lung in five lobes, with scattered lesions."""
    lobes = np.zeros(SHAPE, np.uint8)
    lobes[4:8, 3:11, 4:13], lobes[1:4, 3:11, 4:13], lobes[1:8, 11:19, 4:13] = 1, 2, 3
    lobes[1:8, 3:11, 17:26], lobes[1:8, 11:19, 17:26] = 4, 5
    lesions = np.random.default_rng(seed).choice(3, SHAPE, p=(0.66, 0.17, 0.17)) * (lobes > 0)
    masks = {"lungs": np.take([0, 1, 1, 1, 2, 2], lobes), "lesions": lesions, "effusion": 0 * lobes}
    stored, origins = {k: v.T for k, v in masks.items()}, dict.fromkeys(masks, "model")
    joined = Segmentation.from_masks(stored, VOLUME.geometry, origins, SEGMENTS)
    return PackedMasks.of(joined.adding_mask("lobes", lobes, "model"), BOX)


def unpacked(masks):
    segmentation = masks.segmentation(SEGMENTS, {})
    return {name: segmentation.mask(name).T for name in masks.values}


points = st.tuples(*(st.integers(-20, 10 * size + 20).map(lambda n: n / 10) for size in SHAPE))
to = st.sampled_from(list(targets(chest(), SEGMENTS)))
strokes = st.builds(
    Stroke,
    to=to,
    path=st.lists(points, min_size=1, max_size=3),
    radius_mm=st.integers(0, 12),
    hu=st.none() | st.just((-500, 0)),
    within_lungs=st.booleans(),
)


@given(st.lists(strokes | st.builds(Region, to=to, at=points), max_size=6))
def test_after_any_edits_the_masks_fit_each_other_and_their_counts(edits):
    masks = chest()
    for edit in edits:
        try:
            masks = edited(masks, edit, SEGMENTS, VOLUME)
        except EditError:
            continue
    masks = PackedMasks.from_bytes(masks.to_bytes(), VOLUME.geometry)
    whole = unpacked(masks)
    np.testing.assert_array_equal(np.take([0, 1, 1, 1, 2, 2], whole["lobes"]), whole["lungs"])
    assert not whole["lesions"][whole["lungs"] == 0].any()
    assert not whole["effusion"][whole["lungs"] > 0].any()
    for name, mask in whole.items():
        assert masks.label_ml @ masks.values[name] == pytest.approx(mask.sum() * 0.012)
    for axis in range(3):
        np.testing.assert_array_equal(
            masks.values["lobes"][masks.cut(axis, 5)], whole["lobes"].take(5, axis)
        )


@given(st.integers(0, 99))
def test_a_region_is_one_connected_piece_in_three_dimensions(seed):
    lesions = unpacked(masks := chest(seed))["lesions"]
    pieces, point = (
        cc3d.connected_components(lesions > 0, connectivity=6),
        np.argwhere(lesions)[seed],
    )
    after = edited(masks, Region(to="clear", at=point.tolist()), SEGMENTS, VOLUME)
    np.testing.assert_array_equal(unpacked(after)["lesions"], lesions * (pieces != pieces[*point]))


def test_a_brush_is_a_ball_in_millimetres_and_keeps_to_its_range():
    stroke = Stroke(to="right_effusion", path=[(4, 11, 10), (4, 11, 18)], radius_mm=9)
    z, y, x = np.indices(SHAPE)
    offsets = z - 4, y - 11, x - x.clip(10, 18)
    distance_mm = np.linalg.norm(
        [o * mm for o, mm in zip(offsets, SPACING_MM, strict=True)], axis=0
    )
    painted = unpacked(edited(chest(), stroke, SEGMENTS, VOLUME))["effusion"] > 0
    assert painted[distance_mm < 7].all()
    assert not painted[distance_mm > 11].any()
    limited = stroke.model_copy(update={"hu": (-300, 0)})
    expected = painted & (HU >= -300) & (HU <= 0)
    np.testing.assert_array_equal(
        unpacked(edited(chest(), limited, SEGMENTS, VOLUME))["effusion"], expected
    )


@pytest.mark.parametrize(("within_lungs", "expected"), [(True, [0, 0, 0]), (False, [2, 2, 5])])
def test_a_lesion_painted_outside_joins_the_nearest_lobe_unless_told_not_to(within_lungs, expected):
    stroke = Stroke(to="consolidation", path=[(4, 20, 22)], radius_mm=0, within_lungs=within_lungs)
    after = unpacked(edited(chest(), stroke, SEGMENTS, VOLUME))
    assert [after[name][4, 20, 22] for name in ("lesions", "lungs", "lobes")] == expected


def test_a_lobe_that_is_to_stay_in_the_lung_fills_its_own_and_no_more():
    stroke = Stroke(to="left_lower", path=[(4, 11, 15)], radius_mm=50, within_lungs=True)
    before, after = unpacked(chest()), unpacked(edited(chest(), stroke, SEGMENTS, VOLUME))
    np.testing.assert_array_equal(after["lungs"], before["lungs"])
    np.testing.assert_array_equal(after["lobes"] == 5, before["lungs"] == 2)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (Region(to="tumour", at=(4, 5, 5)), "has no tumour"),
        (Region(to="nothing", at=(4, 10, 15)), "Nothing is outlined"),
        (Region(to="clear", at=(4, 10, 15)), "no lesion"),
        (Region(to="clear", at=(40, 5, 5)), "outside the body"),
        (Stroke(to="clear", path=[(0, 0, 0), (0, 0, 9e4)], radius_mm=1), "over 3 m"),
    ],
)
def test_an_edit_that_can_not_be_made_says_why(edit, cause):
    with pytest.raises(EditError, match=cause):
        edited(chest(), edit, SEGMENTS, VOLUME)
