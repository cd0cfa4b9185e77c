import io

import numpy as np
import pytest

import pandfog
from builders.scans import GUIDED_MODEL, write_nifti
from pandfog.analysis.outline import SECOND_OPINION
from pandfog.errors import BundleError
from pandfog.inference import bundle as bundles
from pandfog.inference.bundle import KNOWN_ANSWER, Bundle, load_bundle
from pandfog.inference.runtime import check_every_network
from pandfog.results.comparison import compare
from support import members_of, shared


@pytest.fixture(scope="module")
def hazy(phantom, phantom_result):
    """The phantom with even ground glass throughout both lungs."""
    voxels, affine = phantom
    filled = np.where(phantom_result.lungs > 0, np.maximum(voxels, -600), voxels)
    return pandfog.Volume.from_array(filled, affine)


def reasons(result):
    return " ".join(doubt.reason for doubt in result.report.doubts)


def without_second_opinion():
    shipped = load_bundle()
    manifest = shipped.manifest.model_copy(update={"second_opinion": None})
    return Bundle.pack(manifest, members_of(shipped))


def test_an_outline_in_doubt_gives_way_to_the_guided_network_and_is_flagged(hazy):
    result, guided = pandfog.segment(hazy), pandfog.segment(hazy, model=GUIDED_MODEL)
    assert np.array_equal(result.lesions, guided.lesions)
    assert result.report.lungs.total.involved_percent > 85
    assert result.report.severity.ct_grade == 4
    assert SECOND_OPINION in reasons(result)
    assert result.report.lungs.total.involved_range_percent is None
    assert result.report.model.sha256 == load_bundle().sha256


def test_without_a_second_opinion_such_an_outline_gets_no_grade(hazy):
    result = pandfog.segment(hazy, model=without_second_opinion())
    assert result.report.severity.ct_grade is None
    assert result.report.lungs.total.involved_range_percent is None
    assert SECOND_OPINION not in reasons(result)


@pytest.mark.slow
@pytest.mark.parametrize(("median_hu", "size"), [(-705, 1), (-675, 1), (-650, 0.8), (-610, 0.78)])
def test_a_healthy_chest_in_expiration_is_not_graded_as_diseased(median_hu, size):
    volume = pandfog.read_scan(shared("hospital/healthy-2.nii.gz"))
    plain = pandfog.segment(volume)
    hu = np.stack([volume.plane(z) for z in range(volume.geometry.shape[0])]).T.astype("f4")
    lung = (plain.lungs > 0) & (hu < 0)
    hu[lung] *= median_hu / np.median(hu[lung])
    affine = plain.affine @ np.diag([size**0.5, size**0.5, size**2, 1])
    result = pandfog.segment(pandfog.Volume.from_array(hu, affine))
    assert result.report.severity.ct_grade in (0, None)
    assert "expiration" in reasons(result)


def test_doubts_about_estimated_lesions_outlast_another_given_mask(hazy, tmp_path):
    empty = write_nifti(
        tmp_path / "none.nii.gz", np.zeros(hazy.geometry.shape[::-1], "u1"), hazy.geometry.affine
    )
    assert SECOND_OPINION in reasons(pandfog.measure(hazy, effusion=empty))
    alone = pandfog.measure(hazy, effusion=empty, model=without_second_opinion())
    assert alone.report.severity.ct_grade is None


def test_a_comparison_says_when_only_one_scan_had_the_second_opinion(
    hazy, phantom_result, tmp_path
):
    phantom_result.save(earlier := tmp_path / "earlier")
    pandfog.segment(hazy).save(later := tmp_path / "later")
    page = compare(earlier, later).page()
    assert "Only one scan had" in page
    assert "Effusion: not assessed, then" in page
    assert "Only one scan had" not in compare(later, later).page()


def test_an_ordinary_chest_keeps_its_first_outline(chest, chest_result):
    assert not chest_result.report.doubts
    alone = pandfog.segment(chest, model=without_second_opinion())
    assert alone.report.lungs == chest_result.report.lungs


def test_a_second_opinion_that_gets_its_known_answer_wrong_is_refused(hazy):
    shipped, buffer = load_bundle(), io.BytesIO()
    second = shipped.second_opinion
    known = dict(np.load(io.BytesIO(second.member(KNOWN_ANSWER))))
    np.savez(buffer, **known | {"labels": known["labels"] * 0})
    wrong = Bundle.pack(second.manifest, members_of(second) | {KNOWN_ANSWER: buffer.getvalue()})
    members = members_of(shipped) | {bundles.SECOND_OPINION: wrong.content}
    broken = Bundle.pack(shipped.manifest, members)
    with pytest.raises(BundleError, match="known answer"):
        pandfog.segment(hazy, model=broken)
    with pytest.raises(BundleError, match="known answer"):
        check_every_network(broken)
