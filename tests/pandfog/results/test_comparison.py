import pytest

from pandfog.analysis.severity import Severity
from pandfog.errors import ComparisonError
from pandfog.image.source import Identity
from pandfog.results.comparison import compare

WHO = {
    "patient_id": "P1",
    "issuer": "A",
    "birth_date": "19600101",
    "study_date": "20200301",
    "patient_name": "Phantom^Chest",
    "sex": "F",
}


@pytest.fixture
def result(phantom_result, tmp_path_factory):
    def make(percent=10.0, kernel="B30", withheld=None, **identity):
        report = phantom_result.report
        right = report.lungs.right.model_copy(update={"involved_percent": percent})
        changes = {
            "lungs": report.lungs.model_copy(update={"right": right}),
            "source": report.source.model_copy(
                update={"identity": Identity(**WHO | identity), "kernel": kernel}
            ),
            "severity": Severity(ct_grade=None if withheld else 1, withheld=withheld),
        }
        folder = tmp_path_factory.mktemp("result")
        (folder / "report.json").write_text(report.model_copy(update=changes).model_dump_json())
        return folder

    return make


@pytest.mark.parametrize(
    ("later", "verdict"),
    [(20, "more opacity"), (3, "less opacity"), (11, "too small to mean anything")],
)
def test_a_change_is_judged_against_the_noise(result, later, verdict):
    comparison = compare(result(10), result(later)).comparison
    assert (comparison.lungs["right"].change_points, comparison.lungs["right"].verdict) == (
        later - 10,
        verdict,
    )
    assert comparison.warnings == []


@pytest.mark.parametrize(
    "other",
    [
        {"patient_id": "P2"},
        {"issuer": "B"},
        {"birth_date": "19600102"},
        {"patient_name": "Phantom^Other"},
        {"sex": "M"},
        {"study_date": "20190101"},
    ],
)
def test_another_patient_or_the_wrong_order_is_refused(result, other):
    with pytest.raises(ComparisonError):
        compare(result(), result(**other))


def test_doubts_are_flagged(result):
    pair = compare(result(), result(30, kernel="<B70>", patient_id="", withheld="Cut off."))
    assert pair.comparison.lungs["right"].verdict == "not comparable"
    for words in ("not certain that these are one patient", "Cut off.", "B30, then &lt;B70&gt;"):
        assert words in pair.page()
