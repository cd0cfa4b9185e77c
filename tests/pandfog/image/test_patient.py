import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandfog.image.patient import Patient, count_patients

DETAILS = {
    "patient_id": "P1",
    "issuer": "A",
    "patient_name": "Müller^Jo^B",
    "birth_date": "19600101",
    "sex": "F",
}
patients = st.builds(
    Patient,
    patient_id=st.sampled_from(["", "P1", "P2"]),
    issuer=st.sampled_from(["", "A", "B"]),
    patient_name=st.text("aB^= é", max_size=6),
    sex=st.sampled_from(["", "F", "M", "U"]),
)


@pytest.mark.parametrize(
    "written",
    [
        *(
            {"patient_name": name}
            for name in ("MULLER^JO^B^^", "Müller^Jo", "Müller Jo B", "Müller^Jo^B^Dr", "^^", "")
        ),
        {"patient_name": "Müller^Jo^B=山田^太郎"},
        {"birth_date": "1960.01.01"},
        {"birth_date": "00000000"},
        {"birth_date": "", "sex": "U"},
    ],
)
def test_another_way_to_write_a_detail_or_its_absence_is_the_same_patient(written):
    assert Patient(**DETAILS).is_same_as(Patient(**DETAILS | written))


@pytest.mark.parametrize(
    ("other", "conflict"),
    [
        ({"patient_id": "p1"}, "ids"),
        ({"issuer": "B"}, "issuers of their ids"),
        ({"patient_name": "Müller^Al^B"}, "names"),
        ({"patient_name": "Müller^Jo^C"}, "names"),
        ({"birth_date": "19600110"}, "birth dates"),
        ({"sex": "M"}, "sexes"),
    ],
)
def test_any_conflict_makes_two_patients(other, conflict):
    first, second = Patient(**DETAILS), Patient(**DETAILS | other)
    assert (first.conflicts_with(second), first.is_same_as(second)) == ([conflict], False)


@pytest.mark.parametrize("lacking", ["patient_id", "issuer"])
def test_a_missing_id_or_issuer_neither_conflicts_nor_matches(lacking):
    first, second = Patient(**DETAILS), Patient(**DETAILS | {lacking: ""})
    assert (first.conflicts_with(second), first.is_same_as(second)) == ([], False)


@given(patients, patients, patients)
def test_the_rule_is_symmetric_and_a_vague_scan_does_not_bridge_two_people(first, second, between):
    assert first.conflicts_with(second) == second.conflicts_with(first)
    assert not first.conflicts_with(first)
    if first.conflicts_with(second):
        assert count_patients([between, first, second]) > 1
