"""The shipped model on one altered chest. benchmarks/hard_cases.py runs them all."""

import nibabel as nib
import numpy as np
import pytest

import hard_cases
import pandfog
from pandfog.inference.bundle import load_bundle
from support import shared

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hard cases")]
CASES = [case for case in hard_cases.CASES if not case.needs_clear_chest]


@pytest.fixture(scope="module")
def altered():
    shared("ct")
    ((_, chest),) = hard_cases.labelled_chests(load_bundle(), "train", ["coronacases-004"])
    return chest


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_altered_chest_is_within_its_limit(altered, case):
    assert abs(case.measure(altered)) <= case.limit


def test_a_real_effusion_is_neither_lung_nor_lesion():
    result = pandfog.segment(shared("effusion/nsclc-024.nii.gz"))
    effusion = result.segmentation.mask("effusion")
    assert not result.lungs[effusion > 0].any()
    assert result.report.lungs.total.effusion_ml == pytest.approx(759, rel=0.2)
    assert result.report.lungs.left.effusion_ml > result.report.lungs.right.effusion_ml
    assert "pleural fluid" in " ".join(doubt.reason for doubt in result.report.doubts)
    labelled = np.asarray(nib.load(shared("effusion/nsclc-024_effusion.nii.gz")).dataobj) > 0
    assert np.mean(result.lesions[labelled] > 0) < 0.1


def test_real_chests_that_are_not_from_a_textbook_get_their_grades():
    grades = [
        pandfog.segment(shared(f"hospital/{name}.nii.gz")).report.severity.ct_grade
        for name in ("pneumonia-1", "healthy-2")
    ]
    assert grades == [1, 0]


def test_a_clear_chest_stays_clear_with_and_without_dependent_density():
    shared("hospital")
    _, chest = next(hard_cases.clear_chests(load_bundle()))
    for case in hard_cases.CASES:
        assert not case.needs_clear_chest or case.measure(chest) <= case.limit
