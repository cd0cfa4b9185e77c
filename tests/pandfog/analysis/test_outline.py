import io

import numpy as np
import pytest

import pandfog
from builders.scans import GUIDED_MODEL
from pandfog.analysis.outline import SECOND_OPINION
from pandfog.errors import BundleError
from pandfog.inference import bundle as bundles
from pandfog.inference.bundle import KNOWN_ANSWER, Bundle, load_bundle
from support import members_of


@pytest.fixture(scope="module")
def hazy(phantom, phantom_result):
    """The phantom with even ground glass throughout both lungs."""
    voxels, affine = phantom
    filled = np.where(phantom_result.lungs > 0, np.maximum(voxels, -600), voxels)
    return pandfog.Volume.from_array(filled, affine)


def reasons(result):
    return [doubt.reason for doubt in result.report.doubts]


def without_second_opinion():
    shipped = load_bundle()
    manifest = shipped.manifest.model_copy(update={"second_opinion": None})
    return Bundle.pack(manifest, members_of(shipped))


def test_an_outline_in_doubt_gives_way_to_the_guided_network_and_is_flagged(hazy):
    result, guided = pandfog.segment(hazy), pandfog.segment(hazy, model=GUIDED_MODEL)
    assert result.report.lungs == guided.report.lungs
    assert result.report.lungs.total.involved_percent > 85
    assert reasons(result) == [*reasons(guided), SECOND_OPINION]
    assert result.report.model.sha256 == load_bundle().sha256


def test_without_a_second_opinion_such_an_outline_gets_no_grade(hazy):
    result = pandfog.segment(hazy, model=without_second_opinion())
    assert result.report.severity.ct_grade is None
    assert result.report.lungs.total.involved_range_percent is None
    assert SECOND_OPINION not in reasons(result)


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
    with pytest.raises(BundleError, match="known answer"):
        pandfog.segment(hazy, model=Bundle.pack(shipped.manifest, members))
